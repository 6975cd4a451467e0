#include "frontend/same_values.h"

#include <algorithm>
#include <utility>

#include "io/slabs.h"

namespace partita {

LazyTensor LazyTensorOf(const StoredArray& stored) {
  return {stored.shape, [stored](const Shard& shard) { return ReadShard(stored, shard); }};
}

bool HoldTheSame(const LazyTensor& original, const LazyTensor& copy, bool transposed) {
  const Shape& shape = original.shape;
  const auto are_equal = [](const Array& a, const Array& b) {
    if (a.dtype() != b.dtype()) return a.ToDoubles() == b.ToDoubles();
    return std::equal(a.data(), a.data() + a.bytes(), b.data()) || a.ToDoubles() == b.ToDoubles();
  };
  if (transposed && (shape.size() != 2 || copy.shape != Shape{shape[1], shape[0]})) return false;
  if (!transposed && copy.shape != shape) {
    // Exporters store only small tensors in a second shape.
    return NumElements(copy.shape) == NumElements(shape) && SlabsOf(shape).size() == 1 &&
           are_equal(original.read(Shard::Whole(shape)), copy.read(Shard::Whole(copy.shape)));
  }
  return std::ranges::all_of(SlabsOf(shape), [&](Shard slab) {
    const Array values = original.read(slab);
    if (!transposed) return are_equal(values, copy.read(slab));
    std::swap(slab.dims[0], slab.dims[1]);
    return are_equal(values, Transposed(copy.read(slab)));
  });
}

Array Transposed(const Array& matrix) {
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  const int64_t size = SizeOf(matrix.dtype());
  Array result(matrix.dtype(), {columns, rows});
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c)
      std::copy_n(matrix.data() + (r * columns + c) * size, size,
                  result.data() + (c * rows + r) * size);
  }
  return result;
}

}  // namespace partita
