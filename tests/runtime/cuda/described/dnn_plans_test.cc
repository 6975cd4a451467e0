// The real cuDNN plans and compiles for GPUs that are only described to it. Nothing runs.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "program/gpu/workspace.h"
#include "runtime/cuda/attention_call.h"
#include "runtime/cuda/convolution.h"
#include "tests/runtime/cuda/library_samples.h"
#include "tests/support/samples.h"

namespace partita::cuda {
namespace {

// The SXM cards.
struct Gpu {
  const char* name;
  int major, multiprocessors, shared_bytes, cache_bytes, core_khz, memory_khz;
};

constexpr Gpu kA100 = {"A100", 8, 108, 163 << 10, 40 << 20, 1'410'000, 1'593'000};
constexpr Gpu kH100 = {"H100", 9, 132, 227 << 10, 50 << 20, 1'980'000, 2'619'000};

int described_major = 0;

class DnnPlans : public testing::TestWithParam<Gpu> {
 protected:
  void SetUp() override {
    // Loaded first, it is what cuDNN then finds under its name.
    ASSERT_NE(dlopen("tests/runtime/cuda/described/libcuda.so.1", RTLD_NOW), nullptr) << dlerror();
    const Gpu& gpu = GetParam();
    described_major = gpu.major;
    target_.description = fmt::format(
        R"({{"deviceName": "{}", "deviceVer": {}00, "multiProcessorCount": {},
        "maxSharedMemoryPerBlockOptin": {}, "l2CacheSize": {}, "smClockRateKHz": {},
        "memClockRateKHz": {}, "totalGlobalMem": 85000000000, "driverVer": 13000, "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32,
        "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2147483647, 65535, 65535], "supportCoopLaunch": 1, "pciDeviceId": 0,
        "isTccDriver": 0, "cudaDeviceId": 0}})",
        gpu.name, gpu.major, gpu.multiprocessors, gpu.shared_bytes, gpu.cache_bytes, gpu.core_khz,
        gpu.memory_khz);
  }

  std::string RefusalOf(const Call& call) const {
    return DnnAttention(target_, AttentionCall(call).ForDnn()).refusal();
  }

  DnnTarget target_;
};

INSTANTIATE_TEST_SUITE_P(Described, DnnPlans, testing::Values(kA100, kH100),
                         [](const auto& info) { return info.param.name; });

const AttentionCase kPacked = {.batch = 16,
                               .queries = 1024,
                               .query_heads = 12,
                               .width = 64,
                               .causal = true,
                               .packed = true,
                               .flags = {"may_vary"}};
const AttentionCase kGrouped = {.batch = 4,
                                .queries = 2000,
                                .query_heads = 32,
                                .key_heads = 8,
                                .width = 128,
                                .causal = true,
                                .flags = {"may_vary"}};
const AttentionCase kPadded = {
    .batch = 8, .queries = 197, .query_heads = 12, .width = 80, .bias = {8, 1, 1, 197}};
const AttentionCase kBiased = {.batch = 8,
                               .queries = 512,
                               .keys = 301,
                               .query_heads = 8,
                               .width = 64,
                               .bias = {1, 8, 512, 301},
                               .trains_bias = true};
const AttentionCase kWindowed = {.batch = 2,
                                 .queries = 3072,
                                 .query_heads = 32,
                                 .key_heads = 8,
                                 .width = 128,
                                 .causal = true,
                                 .window = 513,
                                 .flags = {"may_vary"}};
constexpr int kQueryFactor = 1;

TEST_P(DnnPlans, AttentionHasEnginesInEveryForm) {
  for (const AttentionCase& form : {kPacked, kGrouped, kPadded, kBiased, kWindowed}) {
    for (const bool backward : {false, true}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        const Call call = form.ToCall(backward, dtype);
        EXPECT_EQ(RefusalOf(call), "") << Describe(call);
      }
    }
  }
}

TEST_P(DnnPlans, AttentionHasEnginesForEachShareOfTheQueries) {
  AttentionCase uneven = kWindowed;
  uneven.queries = uneven.keys = 1000;
  uneven.flags = {};
  for (const AttentionCase& form : {kGrouped, kWindowed, uneven}) {
    for (const bool backward : {false, true}) {
      for (const Call& call : SplitCall(form.ToCall(backward), kQueryFactor, 3)) {
        ASSERT_LT(call.inputs[0].shape[1], form.queries);
        EXPECT_EQ(RefusalOf(call), "") << Describe(call);
      }
    }
  }
}

TEST_P(DnnPlans, ARefusalHasItsReason) {
  EXPECT_THAT(RefusalOf(AttentionCase{.queries = 128, .width = 512}.ToCall(/*backward=*/true)),
              testing::HasSubstr("hidden_dim"));
}

TEST_P(DnnPlans, AttentionCompilesWithinItsPredictedWorkspace) {
  for (const Call& call :
       {kPacked.ToCall(false), kPacked.ToCall(true), kGrouped.ToCall(true), kBiased.ToCall(true),
        kWindowed.ToCall(false), SplitCall(kWindowed.ToCall(true), kQueryFactor, 3)[1],
        SplitCall(kGrouped.ToCall(true), kQueryFactor, 3)[1]}) {
    DnnAttention attention(target_, AttentionCall(call).ForDnn());
    attention.Build();
    ASSERT_EQ(attention.refusal(), "") << Describe(call);
    EXPECT_LE(attention.WorkspaceBytes(), DnnAttentionWorkspaceBytes(call)) << Describe(call);
  }
}

TEST_P(DnnPlans, ConvolutionsUseTensorCoresWithinTheirBudgetButNotForFloat32) {
  const auto check = [&](const std::vector<Call>& calls, bool on_tensor_cores) {
    for (const Call& call : calls) {
      const ConvolutionShape shape = ConvolutionOf(call);
      const DnnConvolution engine = DnnConvolution::Candidates(target_, shape, 1).at(0);
      EXPECT_EQ(engine.UsesTensorCores(), on_tensor_cores) << Describe(call);
      EXPECT_LE(engine.WorkspaceBytes(), shape.workspace_budget) << Describe(call);
    }
  };
  const ConvolutionCase middle = {256, 28, 128, 128, 3, 1};
  for (const ConvolutionCase& layer :
       {middle, {256, 224, 3, 64, 7, 2}, {256, 56, 256, 512, 1, 2}, {256, 7, 512, 512, 3, 1}}) {
    check(layer.ToCalls(DType::kBFloat16), true);
  }
  check(middle.ToCalls(DType::kFloat32), false);
  check(middle.ToCalls(DType::kFloat32, {"tf32"}), true);
}

TEST_P(DnnPlans, UnusualConvolutionsHaveEngines) {
  for (const ConvolutionCase& layer : {ConvolutionCase{32, 56, 96, 96, 7, 1, 96},
                                       {32, 28, 256, 256, 3, 2, 32},
                                       {3, 9, 5, 7, 3, 2}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      for (const Call& call : layer.ToCalls(dtype)) {
        const ConvolutionShape shape = ConvolutionOf(call);
        EXPECT_LE(DnnConvolution::Candidates(target_, shape, 1).at(0).WorkspaceBytes(),
                  shape.workspace_budget)
            << Describe(call);
      }
    }
  }
}

}  // namespace
}  // namespace partita::cuda

// cudnn-frontend asks these two, whatever is described.
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.major = partita::cuda::described_major};
  return cudaSuccess;
}
