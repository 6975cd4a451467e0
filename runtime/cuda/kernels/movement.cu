#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/movement.h"

namespace partita::cuda {
namespace {

template <typename Unit>
void CopyUnits(cudaStream_t stream, const UnitCopy& copy, const void* source, void* target) {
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
  ThreadForEach(stream, count, [=] __device__(int64_t i) { Store(target, i, value); });
}

}  // namespace partita::cuda
