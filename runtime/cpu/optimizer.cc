#include <algorithm>
#include <numeric>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "ops_info/ops/optimizer_math.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/update.h"

namespace partita::cpu {
namespace {

// Squares add up by blocks, and then over the blocks, in an order that no thread count changes.
constexpr int64_t kBlockElements = 16384;

// The inputs are the outputs, then (gradient, settings, totals). `update(step, state, gradient,
// count)` applies a Step to a range of the outputs.
template <typename Step, typename Update>
std::unique_ptr<Kernel> PrepareUpdate(const Call& call, int threads, Update update) {
  if (call.inputs[0].dtype != DType::kFloat32) RefuseTypes(call);
  const Parallel parallel(threads, NumElements(call.inputs[0].shape), 4);
  const bool decay = call.attributes.Flag("decay");
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    PARTITA_CHECK(std::equal(outputs.begin(), outputs.end(), inputs.begin()));
    const Inputs rest = inputs.subspan(outputs.size());
    const Step step(static_cast<const double*>(rest[1]), static_cast<const double*>(rest[2]),
                    decay);
    if (!step.applies) return;
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      float* state[3] = {};
      for (size_t i = 0; i < outputs.size(); ++i)
        state[i] = static_cast<float*>(outputs[i]) + begin;
      update(step, state, static_cast<const float*>(rest[0]) + begin, end - begin);
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareAddSquares(const Call& call, const Context& context) {
  if (call.inputs[1].dtype != DType::kFloat32) RefuseTypes(call);
  const int64_t size = NumElements(call.inputs[1].shape);
  const int64_t blocks = CeilDiv(size, kBlockElements);
  const Parallel parallel(context.threads, blocks, size / blocks);
  return MakeKernel(blocks * sizeof(double), [=](Inputs inputs, Outputs outputs, void* workspace) {
    auto* sums = static_cast<double*>(workspace);
    parallel.ForEach([&](int64_t block) {
      const int64_t begin = block * kBlockElements;
      sums[block] = simd::SumOfSquares(static_cast<const float*>(inputs[1]) + begin,
                                       std::min(kBlockElements, size - begin));
    });
    *static_cast<double*>(outputs[0]) =
        *static_cast<const double*>(inputs[0]) + std::accumulate(sums, sums + blocks, 0.0);
  });
}

std::unique_ptr<Kernel> PrepareSgdUpdate(const Call& call, const Context& context) {
  return PrepareUpdate<SgdStep<float>>(
      call, context.threads,
      [](const auto& step, float** state, const float* gradient, int64_t count) {
        simd::UpdateSgd(step, state[0], state[1], gradient, count);
      });
}

std::unique_ptr<Kernel> PrepareAdamWUpdate(const Call& call, const Context& context) {
  return PrepareUpdate<AdamWStep<float>>(
      call, context.threads,
      [](const auto& step, float** state, const float* gradient, int64_t count) {
        simd::UpdateAdamW(step, state[0], state[1], state[2], gradient, count);
      });
}

}  // namespace partita::cpu
