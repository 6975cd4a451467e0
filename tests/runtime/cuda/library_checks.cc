// More of the conformance suite, for CUDA alone: shapes that reach each path to its libraries.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cost_model/attention_blocks.h"
#include "ops_info/ops/sample_inputs.h"
#include "program/gpu/prediction.h"
#include "program/gpu/workspace.h"
#include "tests/runtime/cuda/library_samples.h"
#include "tests/runtime/kernel_conformance.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

using testing::internal::CaptureStderr;
using testing::internal::GetCapturedStderr;

void Check(Backend& backend, const std::string& op, const Sample& sample, DType dtype,
           std::mt19937& random, bool sharded = false) {
  const Trial trial = DrawTrial(op, sample, dtype, sharded, random).value();
  for (const TensorType& type : trial.call.inputs) {
    if (NumElements(type.shape) == 0) return;
  }
  ExpectMatchesReference(backend, trial);
}

TEST_P(KernelConformance, RandomAttentionRunsOnCudnn) {
  std::mt19937 random(8);
  const auto pick = [&](const Shape& choices) { return choices[random() % choices.size()]; };
  CaptureStderr();
  for (int round = 0; round < 24; ++round) {
    AttentionCase drawn = {.batch = pick({1, 2}), .queries = pick({5, 19, 40})};
    drawn.packed = round % 3 == 0;
    if (!drawn.packed) drawn.keys = pick({drawn.queries, 11, 128});
    drawn.key_heads = pick({1, 2});
    drawn.query_heads = drawn.key_heads * pick({1, 3});
    drawn.width = pick({8, 16});
    drawn.causal = pick({0, 1}) != 0;
    if (pick({0, 1}) != 0) {
      drawn.bias = {pick({1, drawn.batch}), pick({1, drawn.query_heads}), pick({1, drawn.queries}),
                    drawn.keys};
      drawn.trains_bias = drawn.bias[2] > 1;
    }
    const DType dtype = round % 4 == 0 ? DType::kFloat16 : DType::kBFloat16;
    for (const bool backward : {false, true}) {
      Check(*backend_, drawn.Op(backward), drawn.ToSample(backward), dtype, random, round % 2 == 1);
    }
  }
  EXPECT_EQ(GetCapturedStderr(), "");
}

TEST_P(KernelConformance, RandomAttentionRunsInBlocks) {
  std::mt19937 random(12);
  const auto pick = [&](const Shape& choices) { return choices[random() % choices.size()]; };
  for (int round = 0; round < 36; ++round) {
    const DType dtype = std::array{DType::kFloat32, DType::kBFloat16, DType::kFloat16}[round % 3];
    AttentionCase drawn = {.batch = pick({1, 2}), .queries = pick({1, 5, 19, 32})};
    drawn.packed = round % 4 == 0;
    if (!drawn.packed) drawn.keys = pick({drawn.queries, 1, 11, 134});
    drawn.key_heads = pick({1, 2});
    drawn.query_heads = drawn.key_heads * pick({1, 3});
    drawn.width = pick({1, 4, IsHalf(dtype) ? 136 : 8, 12});
    drawn.causal = pick({0, 1}) != 0;
    if (pick({0, 1}) != 0 || drawn.width % 8 == 0) drawn.dropout = 0.1;
    if (pick({0, 1}) != 0) {
      drawn.bias = {pick({1, drawn.batch}), pick({1, drawn.query_heads}), pick({1, drawn.queries}),
                    drawn.keys};
      drawn.trains_bias = pick({0, 1, 1}) != 0;
    }
    for (const bool backward : {false, true}) {
      ASSERT_TRUE(NeedsBlocks(AttentionDescription(AttentionPassOf(drawn.Op(backward)),
                                                   drawn.ToCall(backward, dtype))));
      Check(*backend_, drawn.Op(backward), drawn.ToSample(backward), dtype, random, round % 2 == 1);
    }
  }
}

TEST_P(KernelConformance, RandomAttentionRunsInTiles) {
  std::mt19937 random(15);
  const auto pick = [&](const Shape& choices) { return choices[random() % choices.size()]; };
  for (int round = 0; round < 16; ++round) {
    const DType dtype = round % 3 == 0 ? DType::kFloat16 : DType::kBFloat16;
    AttentionCase drawn = {.batch = pick({1, 2}), .queries = pick({1, 19, 64, 70, 131})};
    drawn.packed = round % 4 == 0;
    if (!drawn.packed) drawn.keys = pick({drawn.queries, 1, 11, 134});
    drawn.key_heads = pick({1, 2});
    drawn.query_heads = drawn.key_heads * pick({1, 2});
    drawn.width = pick({8, 64, 72, 128});
    drawn.causal = pick({0, 1}) != 0;
    drawn.dropout = 0.1;
    if (pick({0, 1}) != 0) {
      drawn.bias = {pick({1, drawn.batch}), pick({1, drawn.query_heads}), pick({1, drawn.queries}),
                    drawn.keys};
    }
    for (const bool backward : {false, true}) {
      ASSERT_TRUE(RunsInTiles(AttentionDescription(drawn.ToCall(backward, dtype))));
      Check(*backend_, drawn.Op(backward), drawn.ToSample(backward), dtype, random, round % 2 == 1);
    }
  }
}

// Each share of the queries has its own diagonal, and keys that it does not see on either side.
TEST_P(KernelConformance, AttentionWithWindowsAndSinksRunsOnCudnn) {
  constexpr int kQueryFactor = 1;
  const AttentionCase forms[] = {
      {.batch = 2, .queries = 50, .query_heads = 4, .key_heads = 2, .causal = true, .window = 9},
      {.queries = 384, .width = 16, .causal = true, .window = 129, .has_sinks = true},
      {.queries = 20, .keys = 31, .width = 64, .causal = true, .window = 1},
      {.batch = 2, .queries = 4, .causal = true, .window = 2},
      {.queries = 33,
       .query_heads = 2,
       .causal = true,
       .packed = true,
       .window = 16,
       .has_sinks = true},
      {.queries = 19, .query_heads = 3, .width = 72, .bias = {1, 1, 1, 19}, .has_sinks = true}};
  CaptureStderr();
  for (const AttentionCase& form : forms) {
    for (const bool backward : {false, true}) {
      const std::string op = form.Op(backward);
      const Sample sample = WithFloatType(op, form.ToSample(backward), DType::kBFloat16).value();
      const Trial whole = {CallOf(op, sample), RandomInputs(op, sample)};
      const AttentionDescription attention(whole.call);
      EXPECT_FALSE(RunsInTiles(attention) || NeedsBlocks(attention));
      ExpectMatchesReference(*backend_, whole);
      if (form.packed) continue;
      for (const Call& part : SplitCall(whole.call, kQueryFactor, 3)) {
        ExpectMatchesReference(*backend_, {part, LocalInputs(part, whole.inputs)});
      }
    }
  }
  EXPECT_EQ(GetCapturedStderr(), "");
}

TEST_P(KernelConformance, RandomAttentionWithDocumentsWindowsAndCapsRunsInTilesOrBlocks) {
  std::mt19937 random(17);
  const auto pick = [&](const Shape& choices) { return choices[random() % choices.size()]; };
  for (int round = 0; round < 30; ++round) {
    const bool in_tiles = round % 5 < 3;
    DType dtype = round % 3 == 0 ? DType::kFloat16 : DType::kBFloat16;
    if (round % 5 == 4) dtype = DType::kFloat32;
    AttentionCase drawn = {.batch = pick({1, 2}), .queries = pick({19, 70, in_tiles ? 200 : 33})};
    drawn.packed = round % 4 == 0;
    if (!drawn.packed) drawn.keys += pick({0, 0, 7});
    drawn.query_heads = pick({1, 2});
    drawn.width = in_tiles ? pick({8, 64, 96}) : pick({4, 256});
    drawn.causal = true;
    drawn.dropout = 0.1 * pick({0, 0, 1});
    drawn.window = pick({0, 0, 1, 17, 80});
    drawn.document_length = pick({0, 1, 9, 60, 60});
    if (drawn.document_length == 0 || pick({0, 1}) != 0) drawn.cap = 0.5;
    drawn.has_sinks = pick({0, 1}) != 0;
    if (pick({0, 1}) != 0) {
      drawn.bias = {1, drawn.query_heads, drawn.queries, drawn.keys};
      drawn.trains_bias = !in_tiles;
    }
    for (const bool backward : {false, true}) {
      const AttentionDescription attention(drawn.ToCall(backward, dtype));
      ASSERT_TRUE(in_tiles ? RunsInTiles(attention) : NeedsBlocks(attention));
      Check(*backend_, drawn.Op(backward), drawn.ToSample(backward), dtype, random, round % 2 == 1);
    }
  }
}

TEST_P(KernelConformance, AttentionInBlocksTakesOnlyTheKeysOfItsWindow) {
  std::mt19937 random(18);
  const AttentionCase form = {.queries = 700,
                              .query_heads = 2,
                              .key_heads = 1,
                              .width = 2,
                              .causal = true,
                              .window = 40,
                              .document_length = 90};
  for (const bool backward : {false, true}) {
    const AttentionBlocks blocks(AttentionDescription(form.ToCall(backward, DType::kFloat32)));
    EXPECT_LT(blocks.KeysOf(blocks.QueriesOf(blocks.Blocks() - 2), 0).size, 200);
    for (const bool sharded : {false, true}) {
      Check(*backend_, form.Op(backward), form.ToSample(backward), DType::kFloat32, random,
            sharded);
    }
  }
}

// As under left padding, the first queries see only masked keys, and later ones none at first.
TEST_P(KernelConformance, AttentionInTilesOverPadding) {
  const AttentionCase form = {
      .queries = 90, .width = 8, .causal = true, .bias = {1, 1, 1, 90}, .dropout = 0.1};
  std::mt19937 random(16);
  const auto draw = [&] { return RandomArray({DType::kBFloat16, {1, 90, 1, 8}}, random()); };
  for (const double masked : {-1e9, -3e38, double{-INFINITY}}) {
    SCOPED_TRACE(masked);
    std::vector<double> mask(form.keys, 0);
    std::fill_n(mask.begin(), 70, masked);
    Trial trial = {form.ToCall(false), {draw(), draw(), draw()}};
    trial.inputs.push_back(Array::FromDoubles(form.bias, mask, trial.call.inputs[3].dtype));
    trial.inputs.push_back(Array::FromInts({3}, {7, 1, 0}));
    // The reference works in float64, whose mask would not swallow other scores.
    trial.inputs[0] = Array::FromDoubles({1, 90, 1, 8}, std::vector(720, 0.0), DType::kBFloat16);
    ExpectMatchesReference(*backend_, trial);
    const std::vector<Array> results = EvaluateReference(trial.call, trial.inputs);
    trial.call = form.ToCall(true);
    trial.inputs.insert(trial.inputs.begin() + 3, {results[0], results[1], draw()});
    ExpectMatchesReference(*backend_, trial);
  }
}

// Narrow heads get a small workspace, so these few already take several rounds of several blocks.
TEST_P(KernelConformance, AttentionInSeveralRoundsAndBlocks) {
  std::mt19937 random(13);
  const AttentionCase by_heads = {.batch = 2,
                                  .queries = 140,
                                  .keys = 301,
                                  .query_heads = 6,
                                  .key_heads = 3,
                                  .width = 3,
                                  .causal = true,
                                  .bias = {2, 6, 1, 301},
                                  .trains_bias = true,
                                  .dropout = 0.1};
  const AttentionCase by_items = {.batch = 3,
                                  .queries = 270,
                                  .width = 4,
                                  .causal = true,
                                  .packed = true,
                                  .bias = {1, 1, 270, 270},
                                  .trains_bias = true};
  for (const auto& [form, dtype] : {std::pair{by_heads, DType::kFloat32},
                                    {by_heads, DType::kBFloat16},
                                    {by_items, DType::kFloat16}}) {
    for (const bool backward : {false, true}) {
      const AttentionBlocks blocks(AttentionDescription(form.ToCall(backward, dtype)));
      EXPECT_GT(blocks.Blocks(), 1);
      EXPECT_GT(blocks.Rounds(), form.key_heads == 1 ? 1 : form.batch);
      Check(*backend_, form.Op(backward), form.ToSample(backward), dtype, random);
    }
  }
}

TEST_P(KernelConformance, AttentionOverRowsTooLongForAWarp) {
  std::mt19937 random(14);
  const AttentionCase form = {.queries = 2201, .width = 2, .causal = true, .dropout = 0.1};
  constexpr int kQueryFactor = 1;
  for (const bool backward : {false, true}) {
    // The last of many ranks, whose few queries see nearly all keys.
    const Call call = SplitCall(form.ToCall(backward, DType::kFloat32), kQueryFactor, 100).back();
    Trial trial = {call};
    for (const TensorType& type : call.inputs) trial.inputs.push_back(RandomArray(type, random()));
    trial.inputs.back() = Array::FromInts({3}, {7, 1, 0});
    if (backward) trial.inputs[4] = RandomArray(call.inputs[4], random(), 7, 8);
    ExpectMatchesReference(*backend_, trial);
  }
}

// Equal scores, and values that are unit vectors, make the output the mask itself.
TEST_P(KernelConformance, AttentionDropsAtTheRateAskedForAndByThePlansMask) {
  constexpr int64_t kSide = 128;
  const Shape shape = {1, kSide, 1, kSide};
  std::vector<double> identity(kSide * kSide);
  const Array zeros = Array::FromDoubles(shape, identity, DType::kBFloat16);
  for (int64_t i = 0; i < kSide; ++i) identity[i * (kSide + 1)] = 1;
  const Array units = Array::FromDoubles(shape, identity, DType::kBFloat16);
  for (const double rate : {0.1, 0.125, 0.01}) {
    SCOPED_TRACE(rate);
    const AttentionCase dropping = {
        .queries = kSide, .width = kSide, .dropout = rate, .flags = {"may_vary"}};
    Trial trial = {dropping.ToCall(false), {zeros, zeros, units, Array::FromInts({3}, {7, 1, 0})}};
    trial.call.input_shards[0].dims[2] = {{.extent = 2, .begin = 1}};
    const std::vector<double> mask = RunTrial(*backend_, trial)[0].ToDoubles();
    const double deviation = std::sqrt(rate * (1 - rate) / mask.size());
    EXPECT_NEAR(1.0 * std::ranges::count(mask, 0) / mask.size(), rate, 4 * deviation);
    EXPECT_NEAR(std::ranges::max(mask) * kSide, 1 / (1 - rate), 0x1p-8);
    EXPECT_TRUE(mask == EvaluateReference(trial.call, trial.inputs)[0].ToDoubles())
        << "the mask is not the reference's";
  }
}

// Three ranks' parts, whose rows start at every distance from a pack's boundary. The labels lie at
// the parts' edges, and every seventh class is masked.
TEST_P(KernelConformance, CrossEntropyOverEachPartOfAVocabulary) {
  constexpr int64_t kPart = 1031;
  constexpr int kClassFactor = 1;
  const Array labels = Array::FromInts(
      {8}, {0, kPart - 1, kPart, 2 * kPart - 1, 2 * kPart, 3 * kPart - 1, 505, -100});
  const Array rows = RandomArray({DType::kFloat32, {8}}, 1, 1, 2);
  const Shape shape = {8, 3 * kPart};
  for (const auto& [dtype, smoothing] :
       {std::pair{DType::kFloat32, 0.0}, {DType::kBFloat16, 0.0}, {DType::kFloat16, 0.1}}) {
    std::vector<double> values = RandomArray({dtype, shape}, 2, -6, 1).ToDoubles();
    for (size_t i = 0; smoothing == 0 && i < values.size(); ++i) {
      if (i % shape[1] % 7 == 4) values[i] = -INFINITY;
    }
    const Array logits = Array::FromDoubles(shape, values, dtype);
    values[kPart + 500] = values.back() = NAN;
    const Attributes attributes = {{"smoothing", smoothing}, {"classes", shape[1]}};
    for (const Trial& whole :
         {MakeTrial("ReduceMax", {{"axes", Shape{1}}, {"wide", 1}},
                    {Array::FromDoubles(shape, values, dtype)}),
          MakeTrial("CrossEntropySums", attributes, {logits, labels, rows}),
          MakeTrial("CrossEntropyGrad", attributes, {logits, labels, rows, rows, rows})}) {
      for (const Call& part : SplitCall(whole.call, kClassFactor, 3)) {
        ASSERT_EQ(part.inputs[0].shape[1], kPart);
        ExpectMatchesReference(*backend_, {part, LocalInputs(part, whole.inputs)});
      }
    }
  }
}

TEST_P(KernelConformance, ProductsWithOddWidthsArePadded) {
  std::mt19937 random(9);
  const Sample::Input y = Floats({131, 133});
  const auto check = [&](const char* equation, std::vector<Sample::Input> inputs,
                         const char* activation, std::initializer_list<const char*> flags) {
    Sample sample = {std::move(inputs), {{"equation", equation}, {"activation", activation}}};
    for (const char* flag : flags) sample.attributes.Set(flag, 1);
    Check(*backend_, "FusedMatMul", sample, DType::kBFloat16, random);
  };
  check("mk,kn->mn", {Floats({131, 129}), Floats({129, 133}), Floats({133})}, "GeluTanh",
        {"has_bias", "keeps_sum"});
  check("mk,nk->mn", {Floats({131, 129}), Floats({133, 129}), y}, "GeluTanhGrad", {});
  check("km,kn->mn", {Floats({129, 131}), Floats({129, 133}), y}, "", {"has_addend", "wide"});
  check("nk,mk->mn", {Floats({133, 128}), Floats({131, 128}), Floats({133}), y}, "Relu",
        {"has_bias", "has_addend"});
}

TEST_P(KernelConformance, ProductsThatMayVaryOrHaveOneRow) {
  std::mt19937 random(10);
  std::vector<Sample> samples = InfoOf("FusedMatMul").Samples();
  for (const char* activation : {"", "GeluTanh"}) {
    for (const int64_t rows : {1, 16}) {
      for (const bool keeps_sum : {false, true}) {
        samples.push_back({{Floats({rows, 8}), Floats({8, 24}), Floats({24})},
                           {{"equation", "mk,kn->mn"},
                            {"activation", activation},
                            {"has_bias", 1},
                            {"keeps_sum", keeps_sum}}});
      }
    }
  }
  for (Sample& sample : samples) {
    sample.attributes.Set("may_vary", 1);
    const bool is_typed = IsHalf(sample.inputs[0].type.dtype);
    Check(*backend_, "FusedMatMul", sample, is_typed ? DType::kFloat32 : DType::kBFloat16, random);
  }
}

TEST_P(KernelConformance, ChannelsThatFillPacks) {
  std::mt19937 random(11);
  const Attributes window = {{"kernel", Shape{3, 3}},     {"strides", Shape{2, 2}},
                             {"dilations", Shape{1, 1}},  {"pads_before", Shape{1, 1}},
                             {"pads_after", Shape{1, 1}}, {"spatial", Shape{9, 7}}};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const auto& [batch, channels] : {std::pair{40, 8}, {5, 72}, {2, 264}}) {
      const Sample::Input x = Floats({batch, 9, 7, channels}, -1, 3);
      const Sample::Input y = Floats({batch, 5, 4, channels});
      const Sample::Input each = Floats({channels}, 0.5, 1.5);
      const auto check = [&](const char* op, const Sample& sample) {
        Check(*backend_, op, sample, dtype, random);
      };
      check("BatchMoments", {{Floats(x.type.shape, 100, 102)}});
      check("BatchNormSums", {{x, x, each}});
      check("BatchNorm", {{x, each, each, each, each}, {{"epsilon", 1e-5}}});
      check("BatchNormGrad", {{x, x, each, each, each, each}});
      check("MaxPool", {{x}, window});
      check("MaxPoolGrad", {{y, x}, window});
      check("SumPool", {{x}, window});
      check("SumPoolGrad", {{y}, window});
    }
  }
}

TEST_P(KernelConformance, WorkspacesAreWithinTheirPrediction) {
  const auto product = [](const char* equation, const Shape& a, const Shape& b) {
    return CallOf("MatMul",
                  {{{{DType::kBFloat16, a}}, {{DType::kBFloat16, b}}}, {{"equation", equation}}});
  };
  std::vector<Call> calls = {product("mk,nk->mn", {4096, 768}, {50257, 768}),
                             product("bqhd,bkhd->bhqk", {8, 512, 12, 64}, {8, 512, 12, 64})};
  for (const Call& call : ConvolutionCase{64, 224, 3, 64, 7, 2}.ToCalls(DType::kBFloat16)) {
    calls.push_back(call);
  }
  for (const int64_t channels : {64, 63}) {
    const TensorType x = {DType::kBFloat16, {64, 112, 112, channels}};
    const TensorType y = {DType::kBFloat16, {64, 56, 56, channels}};
    const Attributes window = ConvolutionCase{64, 112, 1, 1, 3, 2}.ToCalls(x.dtype)[0].attributes;
    calls.push_back(WholeCall("MaxPoolGrad", {window, {y, x}, {x}}));
  }
  const AttentionCase masked = {
      .batch = 32, .queries = 509, .query_heads = 12, .width = 64, .bias = {32, 1, 509, 509}};
  AttentionCase biased = masked;
  biased.bias = {1, 12, 509, 509};
  biased.trains_bias = true;
  for (const bool backward : {false, true}) {
    calls.insert(calls.end(), {masked.ToCall(backward), biased.ToCall(backward)});
  }
  for (const Call& call : calls) {
    const int64_t bytes = backend_->Prepare(call)->WorkspaceBytes();
    const int64_t for_library = call.op.starts_with("Attention") ? DnnAttentionWorkspaceBytes(call)
                                                                 : AlgorithmWorkspaceBytes(call);
    EXPECT_LE(bytes, GpuWorkspaceBytes(call)) << Describe(call);
    if (call.op.starts_with("Conv")) continue;  // cuDNN may do without its own padded copy.
    EXPECT_GE(bytes, 0.9 * (GpuWorkspaceBytes(call) - for_library)) << Describe(call);
  }
}

TEST_P(KernelConformance, AttentionInBlocksTakesItsPredictedWorkspaceWhichIsBounded) {
  const AttentionCase many = {.batch = 64,
                              .queries = 1024,
                              .query_heads = 12,
                              .width = 60,
                              .causal = true,
                              .packed = true,
                              .dropout = 0.1};
  const AttentionCase lengthy = {.queries = 32768,
                                 .query_heads = 8,
                                 .key_heads = 2,
                                 .width = 60,
                                 .causal = true,
                                 .dropout = 0.1};
  for (const AttentionCase& form : {many, lengthy}) {
    for (const bool backward : {false, true}) {
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        const Call call = form.ToCall(backward, dtype);
        const int64_t bytes = backend_->Prepare(call)->WorkspaceBytes();
        EXPECT_EQ(bytes, GpuWorkspaceBytes(call)) << Describe(call);
        EXPECT_LE(bytes, 289 << 20) << Describe(call);
      }
    }
  }
}

}  // namespace
}  // namespace partita
