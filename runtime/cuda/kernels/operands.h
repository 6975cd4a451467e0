#pragma once

// What launchers are given. nvcc reads this folder, so its headers stay free of other libraries.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "graph/dtype.h"
#include "ops_info/ops/host_device.h"

namespace partita::cuda {

// Arrays in device memory. Kernels branch on the type as they load and store, the same way in every
// thread, so one kernel serves all types that share their arithmetic.
struct In {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct Out {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// One run of an operator. The operands are in the operator's order, and absent ones are null.
struct Operands {
  static constexpr int kMostInputs = 8;
  static constexpr int kMostOutputs = 4;

  cudaStream_t stream = nullptr;
  In in[kMostInputs];
  Out out[kMostOutputs];
  void* workspace = nullptr;
  // The addresses of all operands, for operators that have more than `in` and `out` hold.
  const void* const* all_in = nullptr;
  void* const* all_out = nullptr;
};

// The elements in 16 bytes, which is the most that a thread moves at once. Not for float64.
constexpr int FullPackSize(DType dtype) { return IsHalf(dtype) ? 8 : 4; }

// Maps the row-major positions of a box to offsets in an array.
struct Indexer {
  static constexpr int kMostDims = 16;

  int rank = 1;
  int64_t offset = 0;
  int64_t extents[kMostDims] = {};
  int64_t strides[kMostDims] = {};

  PARTITA_HOST_DEVICE int64_t operator()(int64_t position) const {
    int64_t result = offset;
    for (int d = rank - 1; d > 0; --d) {
      result += position % extents[d] * strides[d];
      position /= extents[d];
    }
    return result + position * strides[0];
  }
};

// An array as [outer, extent, inner]. A line is the elements that differ only along the middle.
struct AxisView {
  int64_t outer = 1;
  int64_t extent = 1;
  int64_t inner = 1;

  PARTITA_HOST_DEVICE int64_t lines() const { return outer * inner; }
  PARTITA_HOST_DEVICE int64_t size() const { return lines() * extent; }

  PARTITA_HOST_DEVICE int64_t Offset(int64_t line, int64_t along) const {
    return (line / inner * extent + along) * inner + line % inner;
  }
  PARTITA_HOST_DEVICE int64_t LineOf(int64_t offset) const {
    return offset / (extent * inner) * inner + offset % inner;
  }
  PARTITA_HOST_DEVICE int64_t AlongOf(int64_t offset) const { return offset / inner % extent; }
};

// What decides which elements dropout keeps, besides the key in device memory.
struct DropoutMask {
  double rate = 0;
  int64_t stream = 0;
  Indexer global;            // From local to global positions, in the batch's first micro-batch.
  int64_t batch_stride = 0;  // How far they move for each row of the batch.
};

}  // namespace partita::cuda
