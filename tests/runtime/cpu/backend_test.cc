#include "runtime/cpu/backend.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "tests/runtime/experts_layer.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/runtime/large_samples.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(CpuBackendTest, TheThreadCountChangesNoBitOutsideOneDnn) {
  const auto one = MakeCpuBackend(1);
  const auto seven = MakeCpuBackend(7);
  std::mt19937 random(1);
  for (const auto& [op, sample] : LargeSamples()) {
    if (op.starts_with("Conv")) continue;
    const Trial trial = *DrawTrial(op, sample, DType::kFloat32, /*sharded=*/false, random);
    EXPECT_TRUE(std::ranges::equal(RunTrial(*one, trial), RunTrial(*seven, trial), SameBits))
        << Describe(trial.call);
  }
}

TEST(CpuBackendTest, TheThreadCountChangesNoBitOfAnyPassOfExperts) {
  std::mt19937 random(2);
  for (const auto& [op, sample] : LargeSamples()) {
    if (op != "Experts") continue;
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      const Trial forward = *DrawTrial(op, sample, dtype, /*sharded=*/false, random);
      const auto results = [&](int threads) {
        const auto backend = MakeCpuBackend(threads);
        return RunExpertsLayer(forward, [&](const Trial& one) { return RunTrial(*backend, one); });
      };
      const std::vector<LayerResult> alone = results(1);
      for (const int threads : {2, 5}) {
        EXPECT_TRUE(std::ranges::equal(alone, results(threads), SameBits, &LayerResult::values,
                                       &LayerResult::values))
            << Describe(forward.call) << " on " << threads;
      }
    }
  }
}

TEST(CpuBackendTest, LinearAttentionKeepsStatesOnlyBetweenChunks) {
  const TensorType x{DType::kFloat32, {1, 32768, 8, 128}};
  const TensorType logs{DType::kFloat32, {1, 32768, 8, 1}};
  const TensorType rates{DType::kFloat32, {1, 32768, 8}};
  const int64_t bytes = NumElements(x.shape) * SizeOf(x.dtype);
  const auto workspace = [&](const std::string& op, const std::vector<TensorType>& inputs) {
    const Attributes attributes = {{"delta", 1}};
    const Call call = WholeCall(op, {attributes, inputs, InfoOf(op).Infer(attributes, inputs)});
    return MakeCpuBackend(4)->Prepare(call)->WorkspaceBytes();
  };
  EXPECT_LT(workspace("LinearAttention", {x, x, x, logs, rates}), bytes / 50);
  EXPECT_LT(workspace("LinearAttentionGrad", {x, x, x, logs, rates, x}), 3 * bytes);
}

TEST(CpuBackendTest, AttentionsWorkspaceIsSmallerThanItsQueries) {
  const TensorType q{DType::kFloat32, {1, 32768, 8, 64}};
  const TensorType log_sums{DType::kFloat32, {1, 32768, 8}};
  const Attributes attributes = {{"scale", 0.125}, {"causal", 1}, {"dropout", 0.0}};
  for (const int threads : {4, 64}) {
    for (const Call& call :
         {WholeCall("Attention", {attributes, {q, q, q}, {q, log_sums}}),
          WholeCall("AttentionGrad", {attributes, {q, q, q, q, log_sums, q}, {q, q, q}})}) {
      EXPECT_LT(MakeCpuBackend(threads)->Prepare(call)->WorkspaceBytes(),
                NumElements(q.shape) * sizeof(float));
    }
  }
}

TEST(CpuBackendTest, FewChannelsDoNotInflateAConvolutionsWorkspace) {
  const TensorType image{DType::kFloat32, {8, 128, 128, 2}};
  const TensorType weight{DType::kFloat32, {2, 2, 3, 3}};
  const Shape ones = {1, 1};
  const Attributes window = {
      {"strides", ones}, {"dilations", ones}, {"pads_before", ones}, {"pads_after", ones}};
  for (const Call& call : {WholeCall("Conv", {window, {image, weight}, {image}}),
                           WholeCall("ConvGradInput", {window, {image, weight}, {image}}),
                           WholeCall("ConvGradWeight", {window, {image, image}, {weight}})}) {
    EXPECT_LE(MakeCpuBackend(1)->Prepare(call)->WorkspaceBytes(), 2 * OperandBytes(call))
        << call.op;
  }
}

TEST(CpuBackendTest, RefusesWhatItHasNoKernelFor) {
  const auto backend = MakeCpuBackend(1);
  const TensorType doubles{DType::kFloat64, {3}};
  const auto prepare = [&](const char* op) {
    return [&, op] { backend->Prepare(WholeCall(op, {{{"axis", 0}}, {doubles}, {doubles}})); };
  };
  EXPECT_THAT(prepare("Softmax"),
              ThrowsMessage<InputError>(HasSubstr("no fast kernel for Softmax on float64[3]")));
  EXPECT_THAT(prepare("Exp"),
              ThrowsMessage<InputError>(HasSubstr("no fast kernel for Exp on float64[3]")));
  EXPECT_THAT(prepare("Fourier"), ThrowsMessage<InputError>(HasSubstr("no kernel for Fourier")));
}

TEST(CpuBackendTest, RefusesAThreadCountOutOfRange) {
  for (const int threads : {0, -1, 4097}) {
    EXPECT_THAT([=] { MakeCpuBackend(threads); },
                ThrowsMessage<InputError>(HasSubstr("from 1 to 4096")));
  }
  EXPECT_EQ(MakeCpuBackend(1)->Description(), "CPU, 1 thread");
  EXPECT_EQ(MakeCpuBackend(4)->Description(), "CPU, 4 threads");
}

TEST(CpuBackendTest, AllocatedPagesStayUntouched) {
  constexpr int64_t kBytes = 64 << 20;
  const auto backend = MakeCpuBackend(1);
  const DeviceMemory memory = backend->Allocate(kBytes);
  std::vector<unsigned char> resident(kBytes / getpagesize());
  ASSERT_EQ(mincore(memory.get(), kBytes, resident.data()), 0);
  EXPECT_EQ(std::ranges::count_if(resident, [](unsigned char page) { return page & 1; }), 0);
}

TEST(CpuBackendTest, RunningOutOfMemoryNamesARemedy) {
  EXPECT_THAT([] { MakeCpuBackend(1)->Allocate(int64_t{1} << 60); },
              ThrowsMessage<std::runtime_error>(HasSubstr("use a smaller batch")));
}

}  // namespace
}  // namespace partita
