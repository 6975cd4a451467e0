#pragma once

#include <functional>

#include "io/stored_array.h"

namespace partita {

// A tensor whose values are read a part at a time.
struct LazyTensor {
  Shape shape;
  std::function<Array(const Shard&)> read;
};

LazyTensor LazyTensorOf(const StoredArray& stored);

// Whether `copy` has the elements of `original`, as the `transposed` matrix or else in the same
// order. It reads a few megabytes at a time, and stops at the first that differ.
bool HoldTheSame(const LazyTensor& original, const LazyTensor& copy, bool transposed = false);

// Of a matrix.
Array Transposed(const Array& matrix);

}  // namespace partita
