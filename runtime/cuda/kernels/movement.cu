#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/movement.h"

namespace partita::cuda {
namespace {

constexpr int kTransposedSide = 64;

// A block turns a tile over in shared memory, so that it both reads and writes along rows.
template <typename Unit>
void TransposePlanes(cudaStream_t stream, const UnitCopy& copy, const Unit* source, Unit* target) {
  const int64_t down = (copy.plane.rows - 1) / kTransposedSide + 1;
  const int64_t across = (copy.plane.columns - 1) / kTransposedSide + 1;
  BlockForEach(stream, copy.count * down * across, [=] __device__(int64_t item) {
    constexpr int kLinesAtOnce = kBlockSize / kTransposedSide;
    // One more word in each line spreads a column over all banks.
    __shared__ Unit tile[kTransposedSide][kTransposedSide + (sizeof(Unit) + 3) / sizeof(Unit)];
    const TransposedPlane& plane = copy.plane;
    const int64_t column = item % across * kTransposedSide;
    const int64_t row = item / across % down * kTransposedSide;
    const int64_t which = item / across / down;
    const int along = threadIdx.x % kTransposedSide;
    const Unit* from = source + copy.source(which) + column * plane.source_pitch + row + along;
    Unit* to = target + copy.target(which) + row * plane.target_pitch + column + along;
#pragma unroll
    for (int k = 0; k < kTransposedSide; k += kLinesAtOnce) {
      const int line = k + threadIdx.x / kTransposedSide;
      const bool inside = row + along < plane.rows && column + line < plane.columns;
      tile[line][along] = inside ? from[line * plane.source_pitch] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTransposedSide; k += kLinesAtOnce) {
      const int line = k + threadIdx.x / kTransposedSide;
      if (row + line < plane.rows && column + along < plane.columns) {
        to[line * plane.target_pitch] = tile[along][line];
      }
    }
    __syncthreads();
  });
}

template <typename Unit>
void CopyUnits(cudaStream_t stream, const UnitCopy& copy, const void* source, void* target) {
  if constexpr (sizeof(Unit) < sizeof(uint4)) {
    if (copy.plane.rows > 0) {
      return TransposePlanes(stream, copy, static_cast<const Unit*>(source),
                             static_cast<Unit*>(target));
    }
  }
  ThreadForEach(stream, copy.count, [=] __device__(int64_t i) {
    static_cast<Unit*>(target)[copy.target(i)] = static_cast<const Unit*>(source)[copy.source(i)];
  });
}

}  // namespace

void LaunchCopy(cudaStream_t stream, const UnitCopy& copy, const void* source, void* target) {
  switch (copy.unit_bytes) {
    case 1: return CopyUnits<uint8_t>(stream, copy, source, target);
    case 2: return CopyUnits<uint16_t>(stream, copy, source, target);
    case 4: return CopyUnits<uint32_t>(stream, copy, source, target);
    case 8: return CopyUnits<uint64_t>(stream, copy, source, target);
    default: return CopyUnits<uint4>(stream, copy, source, target);
  }
}

void LaunchFill(cudaStream_t stream, double value, Out target, int64_t count) {
  if (value == 0 && !std::signbit(value)) {
    return Check(cudaMemsetAsync(target.data, 0, count * SizeOf(target.dtype), stream), "zeroing");
  }
  ThreadForEach(stream, count, [=] __device__(int64_t i) { Store(target, i, value); });
}

}  // namespace partita::cuda
