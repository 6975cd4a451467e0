#include "graph/array.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace partita {
namespace {

template <typename Visitor>
void VisitType(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kFloat16: return visit(Eigen::half());
    case DType::kBFloat16: return visit(Eigen::bfloat16());
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kUInt64: return visit(uint64_t{});
    case DType::kBool: return visit(bool{});
  }
}

int64_t Truncate(double value) {
  constexpr double kLimit = 0x1p63;
  if (std::isnan(value)) return 0;
  if (value >= kLimit) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(value, -kLimit));
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (!std::is_arithmetic_v<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (!std::is_arithmetic_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(Truncate(value));
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
  }
}

}  // namespace

void ConvertElements(const void* source, DType from, void* target, DType to, int64_t count) {
  if (count == 0) return;
  if (from == to && from != DType::kBool) {
    std::memcpy(target, source, count * SizeOf(from));
    return;
  }
  // A file's booleans may be any byte, so they are read as numbers.
  VisitType(from == DType::kBool ? DType::kUInt8 : from, [&]<typename From>(From) {
    VisitType(to, [&]<typename To>(To) {
      const auto* in = static_cast<const std::byte*>(source);
      auto* out = static_cast<std::byte*>(target);
      for (int64_t i = 0; i < count; ++i) {
        From value;
        std::memcpy(static_cast<void*>(&value), in + i * sizeof(From), sizeof(From));
        const To converted =
            from == DType::kBool ? Convert<To>(Convert<bool>(value)) : Convert<To>(value);
        std::memcpy(out + i * sizeof(To), &converted, sizeof(To));
      }
    });
  });
}

Array::Array(DType dtype, Shape shape)
    : dtype_(dtype), shape_(std::move(shape)), storage_(new std::byte[bytes()]()) {}

Array Array::FromDoubles(Shape shape, const std::vector<double>& values, DType dtype) {
  Array array(dtype, std::move(shape));
  PARTITA_CHECK(array.size() == std::ssize(values));
  ConvertElements(values.data(), DType::kFloat64, array.data(), dtype, array.size());
  return array;
}

Array Array::FromInts(Shape shape, const std::vector<int64_t>& values, DType dtype) {
  Array array(dtype, std::move(shape));
  PARTITA_CHECK(array.size() == std::ssize(values));
  ConvertElements(values.data(), DType::kInt64, array.data(), dtype, array.size());
  return array;
}

Array Array::CastTo(DType dtype) const {
  if (dtype == dtype_) return *this;
  Array result(dtype, shape_);
  ConvertElements(data(), dtype_, result.data(), dtype, size());
  return result;
}

Array Array::Reshaped(Shape shape) const {
  PARTITA_CHECK(NumElements(shape) == size());
  Array result = *this;
  result.shape_ = std::move(shape);
  return result;
}

std::vector<double> Array::ToDoubles() const {
  std::vector<double> result(size());
  ConvertElements(data(), dtype_, result.data(), DType::kFloat64, size());
  return result;
}

std::vector<int64_t> Array::ToInts() const {
  std::vector<int64_t> result(size());
  ConvertElements(data(), dtype_, result.data(), DType::kInt64, size());
  return result;
}

}  // namespace partita
