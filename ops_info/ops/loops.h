#pragma once

// Loops from which to write OpInfo::Evaluate.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "graph/array.h"

namespace partita {

// Calls `visit` with a double or an int64_t, whichever the wide `array` holds.
template <typename Visitor>
void VisitWide(const Array& array, const Visitor& visit) {
  if (IsFloat(array.dtype())) {
    visit(double{});
  } else {
    visit(int64_t{});
  }
}

// A shape seen as [outer, extent, inner] around one axis.
struct AroundAxis {
  AroundAxis(const Shape& shape, int axis)
      : outer(NumElements(std::span(shape).first(axis))),
        extent(shape[axis]),
        inner(NumElements(std::span(shape).subspan(axis + 1))) {}

  // A line is the elements that differ only along the axis.
  int64_t lines() const { return outer * inner; }
  int64_t Offset(int64_t line, int64_t position) const {
    return (line / inner * extent + position) * inner + line % inner;
  }

  int64_t outer;
  int64_t extent;
  int64_t inner;
};

// Calls visit(i, offsets) for the i-th position of `shape` in row-major order, with that
// position's offset under each set of strides.
template <size_t kSets, typename Visitor>
void ForEachOffset(const Shape& shape, const std::array<Shape, kSets>& strides,
                   const Visitor& visit) {
  Shape index(shape.size(), 0);
  std::array<int64_t, kSets> offsets{};
  for (int64_t i = 0, count = NumElements(shape); i < count; ++i) {
    visit(i, offsets);
    for (int d = std::ssize(shape) - 1; d >= 0; --d) {
      const int64_t move = index[d] + 1 < shape[d] ? 1 : -index[d];
      index[d] += move;
      for (size_t set = 0; set < kSets; ++set) offsets[set] += move * strides[set][d];
      if (move == 1) break;
    }
  }
}

// The same, with the offsets of `arrays` as they broadcast to `shape`.
template <typename Visitor, typename... Arrays>
void ForEachBroadcast(const Shape& shape, const Visitor& visit, const Arrays&... arrays) {
  ForEachOffset<sizeof...(arrays)>(shape, {BroadcastStrides(arrays.shape(), shape)...}, visit);
}

}  // namespace partita
