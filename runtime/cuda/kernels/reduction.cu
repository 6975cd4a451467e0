#include "runtime/cuda/kernels/reduce.cuh"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {
namespace {

template <typename T>
void ReduceAs(const Operands& operands, const AxesReduction& axes, Reduction reduction) {
  const In x = operands.in[0];
  const auto term = [=] __device__(int64_t result, int64_t t) {
    return Load<T>(x, axes.kept(result) + axes.reduced(t));
  };
  Reduce<T>(operands.stream, axes.grid, reduction, term, operands.out[0], operands.workspace);
}

template <typename T>
void CumSumAs(const Operands& operands, AxisView view, bool exclusive, bool reverse) {
  const In x = operands.in[0];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, view.lines(), [=] __device__(int64_t line) {
    T sum = 0;
    for (int64_t i = 0; i < view.extent; ++i) {
      const int64_t at = view.Offset(line, reverse ? view.extent - 1 - i : i);
      const T next = scalar::Add(sum, Load<T>(x, at));
      Store(y, at, exclusive ? sum : next);
      sum = next;
    }
  });
}

template <typename T>
struct Candidate {
  T value = 0;
  int64_t index = -1;  // None, which comes last.
};

// NaN counts as the largest value.
template <typename T>
__device__ bool Precedes(Candidate<T> a, Candidate<T> b, bool largest) {
  if (a.index < 0 || b.index < 0) return a.index >= 0;
  const bool a_is_nan = a.value != a.value;
  const bool b_is_nan = b.value != b.value;
  if (a.value == b.value || (a_is_nan && b_is_nan)) return a.index < b.index;
  return (a_is_nan || a.value > b.value) == largest;
}

// Each of k passes over a line finds the best element after the one found before.
template <typename T>
void TopIndicesAs(const Operands& operands, AxisView view, int64_t k, bool largest) {
  const In x = operands.in[0];
  const Out indices = operands.out[0];
  const AxisView top = {view.outer, k, view.inner};
  WarpForEach(operands.stream, view.lines(), [=] __device__(int64_t line) {
    Candidate<T> last;
    for (int64_t place = 0; place < top.extent; ++place) {
      Candidate<T> best;
      for (int64_t i = Lane(); i < view.extent; i += kWarpSize) {
        const Candidate<T> next = {Load<T>(x, view.Offset(line, i)), i};
        const bool left = place == 0 || Precedes(last, next, largest);
        if (left && Precedes(next, best, largest)) best = next;
      }
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        const Candidate<T> other = {FromPartner(best.value, distance),
                                    FromPartner(best.index, distance)};
        if (Precedes(other, best, largest)) best = other;
      }
      if (Lane() == 0) Store(indices, top.Offset(line, place), best.index);
      last = best;
    }
  });
}

}  // namespace

void LaunchReduce(const Operands& operands, const AxesReduction& axes, Reduction reduction) {
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { ReduceAs<decltype(zero)>(operands, axes, reduction); });
}

void LaunchCumSum(const Operands& operands, AxisView view, bool exclusive, bool reverse) {
  WithArithmeticOf(operands.in[0].dtype, [&](auto zero) {
    CumSumAs<decltype(zero)>(operands, view, exclusive, reverse);
  });
}

void LaunchTopIndices(const Operands& operands, AxisView view, int64_t k, bool largest) {
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { TopIndicesAs<decltype(zero)>(operands, view, k, largest); });
}

}  // namespace partita::cuda
