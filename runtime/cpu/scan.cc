#include <algorithm>
#include <numeric>
#include <type_traits>

#include "graph/arithmetic.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"

namespace partita::cpu {
namespace {

constexpr int64_t kStripColumns = 64;

template <typename T>
std::unique_ptr<Kernel> PrepareCumSumOf(const Call& call, int threads) {
  using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
  const AxisView view(call.inputs[0].shape, call.attributes.Int("axis"));
  const int64_t strips = CeilDiv(view.inner, kStripColumns);
  const Parallel parallel(threads, view.outer * strips, 4 * view.extent * view.inner / strips);
  const bool exclusive = call.attributes.Flag("exclusive");
  const bool reverse = call.attributes.Flag("reverse");
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const auto* x = static_cast<const T*>(inputs[0]);
    auto* y = static_cast<T*>(outputs[0]);
    parallel.ForEach([&](int64_t item) {
      const int64_t first_column = item % strips * kStripColumns;
      const int64_t columns = std::min(kStripColumns, view.inner - first_column);
      const int64_t start = view.StartOf(item / strips * view.inner + first_column);
      Total totals[kStripColumns];
      std::fill_n(totals, columns, 0);
      for (int64_t i = 0; i < view.extent; ++i) {
        const int64_t at = start + (reverse ? view.extent - 1 - i : i) * view.inner;
        for (int64_t c = 0; c < columns; ++c) {
          const Total before = totals[c];
          totals[c] = scalar::Add<Total>(before, x[at + c]);
          y[at + c] = exclusive ? before : totals[c];
        }
      }
    });
  });
}

// NaN counts as the largest value.
template <typename T>
bool IsAbove(T a, T b) {
  return a > b || (scalar::IsNaN(a) && !scalar::IsNaN(b));
}

template <typename T>
std::unique_ptr<Kernel> PrepareTopIndicesOf(const Call& call, int threads) {
  const int64_t axis = call.attributes.Int("axis");
  const AxisView view(call.inputs[0].shape, axis);
  const AxisView top(call.outputs[0].shape, axis);
  const Parallel parallel(threads, view.outer * view.inner, 8 * view.extent);
  const bool largest = call.attributes.Flag("largest");
  WorkspaceLayout layout;
  layout.Add<int64_t>(top.extent);
  return MakeKernel(parallel.workers() * layout.bytes(), [=](Inputs inputs, Outputs outputs,
                                                             void* workspace) {
    parallel.ForTasks([&](int64_t line, int worker) {
      const T* x = static_cast<const T*>(inputs[0]) + view.StartOf(line);
      const auto beats = [=](T a, T b) { return largest ? IsAbove(a, b) : IsAbove(b, a); };
      const auto precedes = [&](int64_t i, int64_t j) {
        const T a = x[i * view.inner];
        const T b = x[j * view.inner];
        return beats(a, b) || (i < j && !beats(b, a));
      };
      // The best so far, with the worst of them on top.
      const std::span heap(static_cast<int64_t*>(layout.OfWorker(workspace, worker)), top.extent);
      std::iota(heap.begin(), heap.end(), 0);
      std::ranges::make_heap(heap, precedes);
      T worst = x[heap.front() * view.inner];
      for (int64_t i = top.extent; i < view.extent; ++i) {
        if (!beats(x[i * view.inner], worst)) continue;
        std::ranges::pop_heap(heap, precedes);
        heap.back() = i;
        std::ranges::push_heap(heap, precedes);
        worst = x[heap.front() * view.inner];
      }
      std::ranges::sort_heap(heap, precedes);
      int64_t* out = static_cast<int64_t*>(outputs[0]) + top.StartOf(line);
      for (int64_t i = 0; i < top.extent; ++i) out[i * top.inner] = heap[i];
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareCumSum(const Call& call, const Context& context) {
  const DType dtype = call.inputs[0].dtype;
  if (IsHalf(dtype)) return PrepareWidened(PrepareCumSum, call, context);
  return IsFloat(dtype) ? PrepareCumSumOf<float>(call, context.threads)
                        : PrepareCumSumOf<int64_t>(call, context.threads);
}

std::unique_ptr<Kernel> PrepareTopIndices(const Call& call, const Context& context) {
  const DType dtype = call.inputs[0].dtype;
  if (IsHalf(dtype)) return PrepareWidened(PrepareTopIndices, call, context);
  return IsFloat(dtype) ? PrepareTopIndicesOf<float>(call, context.threads)
                        : PrepareTopIndicesOf<int64_t>(call, context.threads);
}

}  // namespace partita::cpu
