#include "ops_info/ops/checks.h"

#include <algorithm>

#include "graph/error.h"

namespace partita {
namespace {

[[noreturn]] void Refuse(const TensorType& type, std::string_view role, std::string_view need) {
  throw InputError("{} is {}, but must {}", role, ToString(type), need);
}

}  // namespace

void ExpectCount(const std::vector<TensorType>& inputs, size_t count) {
  if (inputs.size() != count) throw InputError("it takes {} inputs, not {}", count, inputs.size());
}

void ExpectFloat(const TensorType& type, std::string_view role) {
  if (!IsFloat(type.dtype)) Refuse(type, role, "be of a float type");
}

void ExpectNumber(const TensorType& type, std::string_view role) {
  if (!IsFloat(type.dtype) && type.dtype != DType::kInt64) {
    Refuse(type, role, "be of a float type or int64");
  }
}

void ExpectDType(const TensorType& type, DType dtype, std::string_view role) {
  if (type.dtype != dtype) Refuse(type, role, fmt::format("be of type {}", NameOf(dtype)));
}

void ExpectType(const TensorType& type, const TensorType& expected, std::string_view role) {
  if (type != expected) Refuse(type, role, "be " + ToString(expected));
}

void ExpectRank(const TensorType& type, size_t rank, std::string_view role) {
  if (type.shape.size() != rank) Refuse(type, role, fmt::format("have {} dimensions", rank));
}

void ExpectRankAtLeast(const TensorType& type, size_t rank, std::string_view role) {
  if (type.shape.size() < rank) Refuse(type, role, fmt::format("have {} or more dimensions", rank));
}

void ExpectBroadcastsTo(const TensorType& type, const Shape& shape, std::string_view role) {
  const auto fits = [](int64_t from, int64_t to) { return from == 1 || from == to; };
  if (type.shape.size() > shape.size() ||
      !std::equal(type.shape.rbegin(), type.shape.rend(), shape.rbegin(), fits)) {
    Refuse(type, role, "broadcast to " + ToString(shape));
  }
}

void ExpectValidShape(const Shape& shape) {
  int64_t bytes = sizeof(double);
  for (const int64_t extent : shape) {
    if (extent < 0) throw InputError("the shape {} has a negative extent", ToString(shape));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      throw InputError("the shape {} has too many elements", ToString(shape));
    }
  }
}

int CheckedAxis(const Attributes& attributes, const TensorType& type) {
  const int64_t axis = attributes.Int("axis");
  if (axis < 0 || axis >= std::ssize(type.shape)) {
    throw InputError("axis {} is out of range for {}", axis, ToString(type));
  }
  return axis;
}

}  // namespace partita
