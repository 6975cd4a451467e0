#pragma once

// Memory is fastest when each thread moves 16 bytes at a time.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "graph/dtype.h"

namespace partita::cuda {

// Adjacent elements, which are loaded and stored as one.
template <typename T, int kElements>
struct alignas(sizeof(T) * kElements) Pack {
  static constexpr int kSize = kElements;

  T elements[kElements];

  __device__ float operator[](int i) const { return static_cast<float>(elements[i]); }
  __device__ void Set(int i, float value) { elements[i] = static_cast<T>(value); }
};

// The size of the packs into which a run of `count` elements divides.
inline int PackSize(DType dtype, int64_t count) {
  const int most = IsHalf(dtype) ? 8 : 4;
  return count % most == 0 ? most : 1;
}

// Calls `visit` with a Pack of `size` elements, as PackSize gave it. Not for float64.
template <typename Visitor>
void WithPack(DType dtype, int size, const Visitor& visit) {
  if (dtype == DType::kBFloat16) {
    return size > 1 ? visit(Pack<__nv_bfloat16, 8>()) : visit(Pack<__nv_bfloat16, 1>());
  }
  if (dtype == DType::kFloat16) {
    return size > 1 ? visit(Pack<__half, 8>()) : visit(Pack<__half, 1>());
  }
  return size > 1 ? visit(Pack<float, 4>()) : visit(Pack<float, 1>());
}

}  // namespace partita::cuda
