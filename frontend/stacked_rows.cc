#include "frontend/stacked_rows.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace partita {
namespace {

Array ReadStacked(const std::vector<Rows>& runs, const Shard& shard) {
  const Shape shape = shard.LocalShape();
  if (NumElements(shape) == 0) return {DType::kFloat32, shape};
  const std::vector<int64_t> rows = shard.GlobalIndices(0);
  std::optional<Array> result;
  auto run = runs.begin();
  int64_t start = 0;  // Of that run, in the stack.
  for (int64_t begin = 0, end = 1; begin < shape[0]; begin = end++) {
    for (; rows[begin] >= start + run->count; ++run) start += run->count;
    while (end < shape[0] && rows[end] == rows[end - 1] + 1 && rows[end] < start + run->count)
      ++end;
    Shard piece = shard;
    piece.dims[0] = {{run->tensor.shape[0], run->first + rows[begin] - start, end - begin}};
    const Array values = run->tensor.read(piece);
    if (!result) result = Array(values.dtype(), shape);
    if (values.dtype() != result->dtype())
      result = result->CastTo(AccumulatorOf(std::max(values.dtype(), result->dtype())));
    ConvertElements(values.data(), values.dtype(),
                    result->data() + result->bytes() / shape[0] * begin, result->dtype(),
                    values.size());
  }
  return *result;
}

}  // namespace

LazyTensor StackedRows(std::vector<Rows> runs) {
  Shape shape = runs.at(0).tensor.shape;
  shape[0] = 0;
  for (const Rows& run : runs) shape[0] += run.count;
  return {shape, [runs = std::move(runs)](const Shard& shard) { return ReadStacked(runs, shard); }};
}

}  // namespace partita
