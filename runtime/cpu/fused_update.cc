// FusedSquares and FusedUpdate. All of a call's tensors are shared out among the threads at once.

#include <algorithm>
#include <numeric>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "ops_info/fused/parts.h"
#include "ops_info/ops/optimizer_math.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/update.h"

namespace partita::cpu {
namespace {

// Small enough to be in the cache still when its 16-bit copy is made. Squares add up by blocks, and
// then over the blocks, in an order that no thread count changes.
constexpr int64_t kBlockElements = 8192;

class Blocks {
 public:
  Blocks(const Shape& sizes, int threads, int64_t cost)
      : sizes_(sizes),
        firsts_(FirstBlocks(sizes)),
        parallel_(threads, count(), cost * std::reduce(sizes.begin(), sizes.end()) / count()) {}

  int64_t count() const { return firsts_.back(); }

  // Calls body(block, tensor, offset, size).
  template <typename Body>
  void ForEach(const Body& body) const {
    parallel_.ForEach([&](int64_t block) {
      const int tensor = std::ranges::upper_bound(firsts_, block) - firsts_.begin() - 1;
      const int64_t offset = (block - firsts_[tensor]) * kBlockElements;
      body(block, tensor, offset, std::min(kBlockElements, sizes_[tensor] - offset));
    });
  }

 private:
  static Shape FirstBlocks(const Shape& sizes) {
    Shape firsts = {0};
    for (const int64_t size : sizes)
      firsts.push_back(firsts.back() + CeilDiv(size, kBlockElements));
    return firsts;
  }

  Shape sizes_;
  Shape firsts_;
  Parallel parallel_;
};

const float* Widened(simd::ConstFloats x, int64_t size, float* spare) {
  if (!IsHalf(x.dtype)) return static_cast<const float*>(x.data);
  simd::Convert(x, {spare}, size, 1);
  return spare;
}

void Update(const SgdStep<float>& step, float** state, const float* gradient, int64_t size) {
  simd::UpdateSgd(step, state[0], state[1], gradient, size);
}

void Update(const AdamWStep<float>& step, float** state, const float* gradient, int64_t size) {
  simd::UpdateAdamW(step, state[0], state[1], state[2], gradient, size);
}

template <typename Step>
std::unique_ptr<Kernel> PrepareRule(const Call& call, int threads) {
  const UpdateOperands operands(call.attributes);
  Shape sizes;
  for (int p = 0; p < operands.Parameters(call.inputs.size()); ++p) {
    sizes.push_back(call.inputs[operands.FirstInput(p)].shape[0]);
  }
  const Blocks blocks(sizes, threads, 4);
  const bool decay = call.attributes.Flag("decay");
  const DType dtype = call.inputs.back().dtype;
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    PARTITA_CHECK(outputs[0] == inputs[operands.FirstInput(0)]);
    const Step step(static_cast<const double*>(inputs[0]), static_cast<const double*>(inputs[1]),
                    decay);
    blocks.ForEach([&](int64_t, int parameter, int64_t offset, int64_t size) {
      const Outputs own = outputs.subspan(operands.FirstOutput(parameter));
      float* state[3] = {};
      for (int i = 0; i < operands.state; ++i) state[i] = static_cast<float*>(own[i]) + offset;
      const simd::ConstFloats raw{inputs[operands.FirstInput(parameter) + operands.state], dtype};
      alignas(64) float spare[kBlockElements];
      if (step.applies) Update(step, state, Widened(raw + offset, size, spare), size);
      if (!operands.copy) return;
      simd::Convert({state[0]}, simd::Floats{own[operands.state], *operands.copy} + offset, size,
                    1);
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareFusedSquares(const Call& call, const Context& context) {
  Shape sizes;
  for (size_t i = 1; i < call.inputs.size(); ++i) sizes.push_back(call.inputs[i].shape[0]);
  const Blocks blocks(sizes, context.threads, 1);
  const DType dtype = call.inputs[1].dtype;
  const auto run = [=](Inputs inputs, Outputs outputs, void* workspace) {
    auto* sums = static_cast<double*>(workspace);
    blocks.ForEach([&](int64_t block, int tensor, int64_t offset, int64_t size) {
      alignas(64) float spare[kBlockElements];
      const simd::ConstFloats x{inputs[1 + tensor], dtype};
      sums[block] = simd::SumOfSquares(Widened(x + offset, size, spare), size);
    });
    *static_cast<double*>(outputs[0]) =
        *static_cast<const double*>(inputs[0]) + std::accumulate(sums, sums + blocks.count(), 0.0);
  };
  return MakeKernel(blocks.count() * sizeof(double), run);
}

std::unique_ptr<Kernel> PrepareFusedUpdate(const Call& call, const Context& context) {
  return call.attributes.String("rule") == "AdamWUpdate"
             ? PrepareRule<AdamWStep<float>>(call, context.threads)
             : PrepareRule<SgdStep<float>>(call, context.threads);
}

}  // namespace partita::cpu
