#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "graph/dtype.h"
#include "graph/error.h"
#include "graph/shape.h"

namespace partita {

// A dense row-major array in host memory. Copies share their storage.
class Array {
 public:
  Array() = default;
  // Filled with zeros.
  Array(DType dtype, Shape shape);

  static Array FromDoubles(Shape shape, const std::vector<double>& values,
                           DType dtype = DType::kFloat64);
  static Array FromInts(Shape shape, const std::vector<int64_t>& values,
                        DType dtype = DType::kInt64);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return NumElements(shape_); }
  int64_t bytes() const { return size() * SizeOf(dtype_); }
  std::byte* data() const { return storage_.get(); }

  // The elements, which must be of T's size.
  template <typename T>
  std::span<T> values() const {
    PARTITA_CHECK(sizeof(T) == SizeOf(dtype_));
    return {reinterpret_cast<T*>(data()), static_cast<size_t>(size())};
  }

  // These two share storage with the result where nothing changes.
  Array CastTo(DType dtype) const;
  Array Reshaped(Shape shape) const;

  std::vector<double> ToDoubles() const;
  std::vector<int64_t> ToInts() const;

 private:
  DType dtype_ = DType::kFloat32;
  Shape shape_ = {0};
  std::shared_ptr<std::byte[]> storage_;
};

// Converts `count` elements, which need not be aligned. Floats round to nearest; a float becomes
// an integer by truncation, saturating, with NaN as 0; any value but 0 is true.
void ConvertElements(const void* source, DType from, void* target, DType to, int64_t count);

}  // namespace partita
