#include <algorithm>
#include <cstdlib>

#include "graph/arithmetic.h"
#include "graph/array.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {
namespace {

// A tile of the source and one of the target fit in the first-level cache together.
constexpr int64_t kTileSide = 64;

// The same copy, in the order that writes the target from front to back.
StridedCopy InTargetOrder(const StridedCopy& copy) {
  Shape order = Ascending(copy.extents.size());
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t d) { return std::abs(copy.target_strides[d]); });
  StridedCopy sorted = copy;
  for (size_t d = 0; d < order.size(); ++d) {
    sorted.extents[d] = copy.extents[order[d]];
    sorted.source_strides[d] = copy.source_strides[order[d]];
    sorted.target_strides[d] = copy.target_strides[order[d]];
  }
  return Simplify(sorted);
}

template <typename T>
std::unique_ptr<Kernel> PrepareRuns(const StridedCopy& copy, int threads) {
  const Walk<2> walk(copy.extents, {copy.source_strides, copy.target_strides});
  const Parallel parallel(threads, walk.size(), 1);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    const T* source = static_cast<const T*>(inputs[0]) + copy.source_offset;
    T* target = static_cast<T*>(outputs[0]) + copy.target_offset;
    const int64_t from_step = walk.steps()[0];
    const int64_t to_step = walk.steps()[1];
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      walk.ForRuns(begin, end, [=](int64_t, const auto& offsets, int64_t count) {
        const T* from = source + offsets[0];
        T* to = target + offsets[1];
        if (to_step == 1 && from_step == 1) {
          std::copy_n(from, count, to);
        } else if (to_step == 1 && from_step == 0) {
          std::fill_n(to, count, T{*from});
        } else {
          for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
        }
      });
    });
  });
}

// For a source that is dense along dimension `across`, and a target that is dense along the last.
std::unique_ptr<Kernel> PrepareTranspose(StridedCopy copy, size_t across, int64_t element_size,
                                         int threads) {
  const simd::Block whole{.rows = std::exchange(copy.extents.back(), 1),
                          .columns = std::exchange(copy.extents[across], 1),
                          .from_stride = copy.source_strides.back(),
                          .to_stride = copy.target_strides[across]};
  const Walk<2> matrices(copy.extents, {copy.source_strides, copy.target_strides});
  const int64_t row_tiles = CeilDiv(whole.rows, kTileSide);
  const int64_t tiles = row_tiles * CeilDiv(whole.columns, kTileSide);
  const Parallel parallel(threads, matrices.size() * tiles, whole.rows * whole.columns / tiles);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    parallel.ForEach([&](int64_t item) {
      const auto [from_matrix, to_matrix] = matrices.OffsetsAt(item / tiles);
      const int64_t row = item % tiles % row_tiles * kTileSide;
      const int64_t column = item % tiles / row_tiles * kTileSide;
      const int64_t from = copy.source_offset + from_matrix + row * whole.from_stride + column;
      const int64_t to = copy.target_offset + to_matrix + column * whole.to_stride + row;
      simd::Block tile = whole;
      tile.rows = std::min(kTileSide, whole.rows - row);
      tile.columns = std::min(kTileSide, whole.columns - column);
      simd::TransposeBits(static_cast<const std::byte*>(inputs[0]) + from * element_size,
                          static_cast<std::byte*>(outputs[0]) + to * element_size, tile,
                          element_size);
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& given, DType dtype, const Context& context) {
  const StridedCopy copy = InTargetOrder(given);
  const size_t across = std::ranges::find(copy.source_strides, 1) - copy.source_strides.begin();
  const int64_t step = copy.source_strides.back();
  if (across + 1 < copy.extents.size() && copy.target_strides.back() == 1 && step != 0 &&
      step != 1 && NumElements(copy.extents) > 0) {
    return PrepareTranspose(copy, across, SizeOf(dtype), context.threads);
  }
  return VisitBits(dtype, [&]<typename T>(T) { return PrepareRuns<T>(copy, context.threads); });
}

std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count,
                                    const Context& context) {
  const Parallel parallel(context.threads, count, 1);
  return VisitBits(dtype, [&]<typename T>(T bits) {
    ConvertElements(&value, DType::kFloat64, &bits, dtype, 1);
    return MakeKernel([=](Inputs, Outputs outputs) {
      T* out = static_cast<T*>(outputs[0]);
      parallel.ForRanges(
          [=](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{bits}); });
    });
  });
}

}  // namespace partita::cpu
