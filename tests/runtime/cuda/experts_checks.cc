// More of the conformance suite, for CUDA alone: routings and sizes that reach each path of the
// experts' kernels. A trial of Experts also runs all of its gradients.
#include <gmock/gmock.h>

#include <array>

#include "ops_info/ops/sample_inputs.h"
#include "program/gpu/prediction.h"
#include "tests/runtime/cuda/library_samples.h"
#include "tests/runtime/kernel_conformance.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

constexpr std::array kFloatTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

void CheckLayer(Backend& backend, const ExpertsCase& layer, DType dtype, std::mt19937& random,
                bool sharded = false) {
  ExpectMatchesReference(backend,
                         DrawTrial("Experts", layer.ToSample(), dtype, sharded, random).value());
}

TEST_P(KernelConformance, ExpertsUnderAnyRouting) {
  std::mt19937 random(18);
  // All of the five experts, one that takes all, some without rows, ids that name none, and no row.
  const std::array<std::pair<int, int>, 5> routings = {{{0, 4}, {2, 2}, {1, 3}, {-3, 7}, {-1, -1}}};
  for (const auto& [least_id, most_id] : routings) {
    for (const DType dtype : kFloatTypes) {
      for (const bool sharded : {false, true}) {
        // With few tokens, the largest result, by which rounding is judged, may be small by chance.
        const ExpertsCase layer = {.tokens = 40 + static_cast<int64_t>(random() % 9),
                                   .experts = 5,
                                   .inner = sharded ? 20 : 8,
                                   .width = random() % 3 == 0 && sharded ? 13 : 24,
                                   .has_biases = sharded,
                                   .least_id = least_id,
                                   .most_id = most_id};
        CheckLayer(*backend_, layer, dtype, random, sharded);
      }
    }
  }
}

// Two experts have more rows than a tile, and no size is a whole number of tiles or of steps.
TEST_P(KernelConformance, ExpertsOverSeveralTiles) {
  std::mt19937 random(19);
  ExpertsCase layer = {.tokens = 140, .experts = 3, .inner = 72, .width = 136, .least_id = 1};
  for (const DType dtype : kFloatTypes) CheckLayer(*backend_, layer, dtype, random);
  layer.inner = 67;
  layer.width = 130;
  layer.has_biases = true;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32})
    CheckLayer(*backend_, layer, dtype, random);
}

// CUTLASS's blocks then go round their stages in every product, and through many groups.
TEST_P(KernelConformance, ExpertsWithLongSumsOrInTheHundreds) {
  std::mt19937 random(20);
  CheckLayer(*backend_, {.tokens = 450, .experts = 2, .inner = 136, .width = 328}, DType::kBFloat16,
             random);
  for (const int64_t tokens : {150, 4200}) {
    CheckLayer(*backend_,
               {.tokens = tokens, .choices = 4, .experts = 300, .least_id = -300, .most_id = 310},
               DType::kBFloat16, random);
  }
}

TEST_P(KernelConformance, ExpertsTakeTheirPredictedWorkspace) {
  const ExpertsCase qwen = {
      .tokens = 8192, .choices = 8, .experts = 128, .inner = 768, .width = 2048};
  const Call large =
      CallOf("Experts", *WithFloatType("Experts", qwen.ToSample(), DType::kBFloat16));
  constexpr int64_t kRowsBytes = 8192 * 8 * (2048 + 768) * 2;
  EXPECT_THAT(GpuWorkspaceBytes(large) - kRowsBytes,
              testing::AllOf(testing::Gt(0), testing::Lt(1 << 20)));
  std::vector<Call> calls = {large};
  for (const char* op : {"Experts", "ExpertsGrad", "ExpertsWeightGrad"}) {
    for (const Sample& sample : InfoOf(op).Samples()) calls.push_back(CallOf(op, sample));
  }
  for (const Call& call : calls)
    EXPECT_EQ(backend_->Prepare(call)->WorkspaceBytes(), GpuWorkspaceBytes(call)) << Describe(call);
}

// Some indices of a line are equal, and some count from its end.
TEST_P(KernelConformance, TheGradientOfARoutersGatesNeedsNoSort) {
  std::mt19937 random(21);
  const Sample sample = {{Floats({3, 50, 12}), Ints({3, 50, 8}, -12, 11), Floats({3, 50, 8})},
                         {{"axis", 2}, {"reduction", "add"}}};
  for (const DType dtype : kFloatTypes) {
    const Trial trial = DrawTrial("ScatterElements", sample, dtype, false, random).value();
    ExpectMatchesReference(*backend_, trial);
    EXPECT_EQ(backend_->Prepare(trial.call)->WorkspaceBytes(), 0);
  }
}

}  // namespace
}  // namespace partita
