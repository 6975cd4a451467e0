#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace partita {

using Shape = std::vector<int64_t>;

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// The product of the extents; 1 for none.
int64_t NumElements(std::span<const int64_t> shape);

// `count` integers that rise by one from `first`, such as all the axes of a tensor.
Shape Ascending(int64_t count, int64_t first = 0);

// Strides of a dense row-major array, in elements.
Shape RowMajorStrides(const Shape& shape);

// NumPy's broadcasting. Throws InputError with both shapes if they do not agree.
Shape BroadcastShapes(const Shape& a, const Shape& b);

// Strides that read a dense array of shape `from` as if broadcast to `to`.
Shape BroadcastStrides(const Shape& from, const Shape& to);

// Turns a negative axis into its positive form. Throws InputError if it is out of range.
int NormalizeAxis(int64_t axis, size_t rank);

// Steps `index` to the next position in row-major order; false once it has gone round.
bool NextIndex(Shape& index, const Shape& shape);

std::string ToString(const Shape& shape);
std::string ToString(const TensorType& type);

}  // namespace partita
