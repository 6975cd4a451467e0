#pragma once

// Ways to move packs for the kernels that take only whole ones. Positions count packs.

#include <cstring>
#include <type_traits>

#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/packs.cuh"

namespace partita::cuda {

// Calls `visit` with a Pack of 16 bytes. Not for float64.
template <typename Visitor>
void WithFullPack(DType dtype, const Visitor& visit) {
  if (dtype == DType::kBFloat16) return visit(Pack<__nv_bfloat16, 8>());
  if (dtype == DType::kFloat16) return visit(Pack<__half, 8>());
  visit(Pack<float, 4>());
}

// Zeroes unless `wanted`. Nothing but the load is under the condition, so that a thread can have
// several of them in flight.
template <typename P>
__device__ inline P LoadPackIf(bool wanted, const void* data, int64_t position) {
  using Bits = std::conditional_t<sizeof(P) == sizeof(uint4), uint4, P>;
  Bits bits = {};
  if (wanted) bits = static_cast<const Bits*>(data)[position];
  P pack;
  memcpy(static_cast<void*>(&pack), &bits, sizeof(bits));
  return pack;
}

// The caches give it up before anything else.
template <typename P>
__device__ inline void StorePackInPassing(void* data, int64_t position, const P& pack) {
  uint4 bits;
  memcpy(&bits, &pack, sizeof(bits));
#ifdef __CUDA_ARCH__
  __stcs(static_cast<uint4*>(data) + position, bits);
#else
  static_cast<uint4*>(data)[position] = bits;
#endif
}

template <typename T, int kSize>
__device__ inline void LoadFloatsAs(const void* data, int64_t position, float (&values)[kSize]) {
  const Pack<T, kSize> pack = static_cast<const Pack<T, kSize>*>(data)[position];
#pragma unroll
  for (int e = 0; e < kSize; ++e) values[e] = pack[e];
}

template <typename T, int kSize>
__device__ inline void StoreFloatsAs(void* data, int64_t position, const float (&values)[kSize]) {
  Pack<T, kSize> pack;
#pragma unroll
  for (int e = 0; e < kSize; ++e) pack.Set(e, values[e]);
  static_cast<Pack<T, kSize>*>(data)[position] = pack;
}

// These two branch on the type, which is any float but float64.
template <int kSize>
__device__ inline void LoadFloats(In in, int64_t position, float (&values)[kSize]) {
  if (in.dtype == DType::kFloat32) return LoadFloatsAs<float>(in.data, position, values);
  if (in.dtype == DType::kFloat16) return LoadFloatsAs<__half>(in.data, position, values);
  LoadFloatsAs<__nv_bfloat16>(in.data, position, values);
}

template <int kSize>
__device__ inline void StoreFloats(Out out, int64_t position, const float (&values)[kSize]) {
  if (out.dtype == DType::kFloat32) return StoreFloatsAs<float>(out.data, position, values);
  if (out.dtype == DType::kFloat16) return StoreFloatsAs<__half>(out.data, position, values);
  StoreFloatsAs<__nv_bfloat16>(out.data, position, values);
}

}  // namespace partita::cuda
