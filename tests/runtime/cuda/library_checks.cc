// More of the conformance suite, for CUDA alone: shapes that reach each path to its libraries.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "ops_info/ops/sample_inputs.h"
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

// Equal scores, and values that are unit vectors, make the output the mask itself. So does such a
// dout make dv its transpose.
TEST_P(KernelConformance, CudnnDropsTheSameInBothPassesAndOthersInEachShard) {
  constexpr int64_t kSide = 64;
  const Shape shape = {1, kSide, 1, kSide};
  std::vector<double> identity(kSide * kSide);
  const Array zeros = Array::FromDoubles(shape, identity, DType::kBFloat16);
  for (int64_t i = 0; i < kSide; ++i) identity[i * (kSide + 1)] = 1;
  const Array units = Array::FromDoubles(shape, identity, DType::kBFloat16);
  const AttentionCase dropping = {
      .queries = kSide, .width = kSide, .dropout = 0.1, .flags = {"any_mask"}};
  const auto key = [](int64_t step) { return Array::FromInts({3}, {7, step, 0}); };
  const auto forward = [&](int64_t step, int64_t head = 0) {
    Trial trial = {dropping.ToCall(false), {zeros, zeros, units, key(step)}};
    trial.call.input_shards[0].dims[2] = {{.extent = 2, .begin = head}};
    return RunTrial(*backend_, trial);
  };
  CaptureStderr();
  const std::vector<Array> results = forward(1);
  EXPECT_THAT(GetCapturedStderr(), testing::HasSubstr("dropout is 0.125 and not 0.1"));
  const std::vector<double> mask = results[0].ToDoubles();
  // Four standard deviations.
  EXPECT_NEAR(1.0 * std::ranges::count(mask, 0) / mask.size(), 0.125, 0.021);
  EXPECT_NEAR(std::ranges::max(mask) * kSide, 1 / 0.875, 0.01);
  EXPECT_FALSE(SameBits(forward(2)[0], results[0]));
  EXPECT_FALSE(SameBits(forward(1, 1)[0], results[0]));

  Trial backward = {dropping.ToCall(true),
                    {zeros, zeros, units, results[0], results[1], units, key(1)}};
  backward.call.input_shards[0].dims[2] = {{.extent = 2}};
  const std::vector<double> dv = RunTrial(*backend_, backward)[2].ToDoubles();
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    ASSERT_EQ(dv[i % kSide * kSide + i / kSide] == 0, mask[i] == 0) << i;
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

}  // namespace
}  // namespace partita
