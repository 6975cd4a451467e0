#pragma once

#include <cstdint>
#include <string_view>

namespace partita {

// Files may hold any of these. A Graph holds only the four float types, kInt64 and kBool (a byte
// that is 0 or 1), which keeps the back ends small.
enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
};

int64_t SizeOf(DType dtype);
std::string_view NameOf(DType dtype);

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kFloat64; }
constexpr bool IsHalf(DType dtype) { return dtype <= DType::kBFloat16; }

// The type in which sums and statistics of `dtype` are kept.
constexpr DType AccumulatorOf(DType dtype) { return IsHalf(dtype) ? DType::kFloat32 : dtype; }

// The type in which reference evaluations hold `dtype`.
constexpr DType WideOf(DType dtype) { return IsFloat(dtype) ? DType::kFloat64 : DType::kInt64; }

}  // namespace partita
