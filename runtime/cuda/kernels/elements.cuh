#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "ops_info/ops/philox.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

template <typename T = float>
__device__ inline T Load(In in, int64_t i) {
  switch (in.dtype) {
    case DType::kFloat32: return T(static_cast<const float*>(in.data)[i]);
    case DType::kBFloat16:
      return T(__bfloat162float(static_cast<const __nv_bfloat16*>(in.data)[i]));
    case DType::kFloat16: return T(__half2float(static_cast<const __half*>(in.data)[i]));
    case DType::kFloat64: return T(static_cast<const double*>(in.data)[i]);
    case DType::kBool: return T(static_cast<const uint8_t*>(in.data)[i]);
    default: return T(static_cast<const int64_t*>(in.data)[i]);
  }
}

template <typename T>
__device__ inline int64_t ToInteger(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return 0;
    if (value >= T(0x1p63)) return INT64_MAX;
    if (value <= T(-0x1p63)) return INT64_MIN;
  }
  return static_cast<int64_t>(value);
}

// Converts as ConvertElements does.
template <typename T>
__device__ inline void Store(Out out, int64_t i, T value) {
  const auto narrow = static_cast<float>(value);
  switch (out.dtype) {
    case DType::kFloat32: static_cast<float*>(out.data)[i] = narrow; break;
    case DType::kBFloat16:
      static_cast<__nv_bfloat16*>(out.data)[i] = __float2bfloat16(narrow);
      break;
    case DType::kFloat16: static_cast<__half*>(out.data)[i] = __float2half(narrow); break;
    case DType::kFloat64: static_cast<double*>(out.data)[i] = static_cast<double>(value); break;
    case DType::kBool: static_cast<uint8_t*>(out.data)[i] = value != T(0); break;
    default: static_cast<int64_t*>(out.data)[i] = ToInteger(value);
  }
}

// Calls `visit` with a zero of the type in which kernels compute on `dtype`.
template <typename Visitor>
void WithArithmeticOf(DType dtype, const Visitor& visit) {
  if (dtype == DType::kFloat64) return visit(double{});
  if (IsFloat(dtype)) return visit(float{});
  visit(int64_t{});
}

// The global position of a local one. `key` holds the seed, the step and the first row.
__device__ inline int64_t GlobalPosition(const DropoutMask& mask, In key, int64_t position) {
  return mask.global(position) + Load<int64_t>(key, 2) * mask.batch_stride;
}

// What dropout multiplies the element at a global position by.
__device__ inline float DropoutFactor(const DropoutMask& mask, In key, int64_t global_position) {
  const bool kept =
      Keep(Load<int64_t>(key, 0), Load<int64_t>(key, 1), mask.stream, global_position, mask.rate);
  return kept ? 1 / static_cast<float>(1 - mask.rate) : 0.0F;
}

}  // namespace partita::cuda
