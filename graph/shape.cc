#include "graph/shape.h"

#include <fmt/ranges.h>

#include <numeric>

#include "graph/error.h"

namespace partita {

int64_t NumElements(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Shape Ascending(int64_t count, int64_t first) {
  Shape values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Shape RowMajorStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int d = std::ssize(shape) - 1; d > 0; --d) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

Shape BroadcastShapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t d = 0; d < shorter.size(); ++d) {
    int64_t& extent = result[result.size() - shorter.size() + d];
    if (extent == 1) {
      extent = shorter[d];
    } else if (shorter[d] != 1 && shorter[d] != extent) {
      throw InputError("shapes {} and {} do not broadcast", ToString(a), ToString(b));
    }
  }
  return result;
}

Shape BroadcastStrides(const Shape& from, const Shape& to) {
  PARTITA_CHECK(from.size() <= to.size());
  const Shape dense = RowMajorStrides(from);
  Shape strides(to.size(), 0);
  for (size_t d = 0; d < from.size(); ++d) {
    if (from[d] != 1) strides[to.size() - from.size() + d] = dense[d];
  }
  return strides;
}

int NormalizeAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    throw InputError("axis {} is out of range for {} dimensions", axis, rank);
  }
  return axis < 0 ? axis + count : axis;
}

bool NextIndex(Shape& index, const Shape& shape) {
  for (int d = std::ssize(shape) - 1; d >= 0; --d) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

std::string ToString(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }

std::string ToString(const TensorType& type) {
  return fmt::format("{}{}", NameOf(type.dtype), ToString(type.shape));
}

}  // namespace partita
