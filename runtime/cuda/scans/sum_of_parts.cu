#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/scans/launchers.h"

namespace partita::cuda {

void LaunchSumOfParts(cudaStream_t stream, const FloatParts& parts, Out sum) {
  const int64_t size = parts.rows * parts.columns;
  ThreadForEach(stream, size, [=] __device__(int64_t at) {
    double total = 0;
#pragma unroll 8
    for (int64_t part = 0; part < parts.count; ++part) total += parts.data[part * size + at];
    Store(sum, parts.columns == 1 ? at : at % parts.columns * parts.rows + at / parts.columns,
          total);
  });
}

}  // namespace partita::cuda
