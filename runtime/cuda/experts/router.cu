#include "runtime/cuda/experts/router.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/reduce.cuh"

namespace partita::cuda {

void LaunchAddToChosen(const Operands& operands, const ChosenElements& shape) {
  const In data = operands.in[0];
  const auto* indices = static_cast<const int64_t*>(operands.in[1].data);
  const In updates = operands.in[2];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, shape.lines * shape.extent, [=] __device__(int64_t at) {
    const int64_t first = int64_t{static_cast<int>(at) / shape.extent} * shape.choices;
    const int along = static_cast<int>(at) % shape.extent;
    float value = Load(data, at);
#pragma unroll 1
    for (int i = 0; i < shape.choices; ++i) {
      const int64_t index = indices[first + i];
      if (index == along || index == along - shape.extent) value += Load(updates, first + i);
    }
    Store(y, at, value);
  });
}

// Neighbouring threads count for neighbouring experts, so a warp reads each id once, and lopsided
// routing costs no more than even routing.
void LaunchExpertLoad(const Operands& operands, const ReductionGrid& grid, int64_t experts) {
  const auto* ids = static_cast<const int64_t*>(operands.in[0].data);
  const int64_t in_line = grid.terms;
  const auto term = [=] __device__(int64_t result, int64_t t) {
    return static_cast<int64_t>(ids[result / experts * in_line + t] == result % experts);
  };
  Reduce<int64_t>(operands.stream, grid, Reduction::kSum, term, operands.out[0],
                  operands.workspace);
}

}  // namespace partita::cuda
