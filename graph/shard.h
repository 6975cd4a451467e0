#pragma once

#include <cstdint>
#include <vector>

#include "graph/array.h"
#include "graph/shape.h"
#include "graph/strided_copy.h"

namespace partita {

// The part [begin, begin + size) of a factor with `extent` values.
struct Span {
  int64_t extent = 1;
  int64_t begin = 0;
  int64_t size = 1;
  // One program serves many micro-batches, so on the batch factor `begin` counts from the
  // micro-batch's first row, which is known only when it runs.
  bool is_batch = false;

  bool operator==(const Span&) const = default;
};

// The elements of a tensor that one rank holds, stored densely in row-major order. Each dimension
// is a product of factors, outermost first, and the rank holds a span of each, so a shard may be
// strided in the whole tensor. A dimension of extent 1 may have no factor.
struct Shard {
  std::vector<std::vector<Span>> dims;

  static Shard Whole(const Shape& shape);

  Shape LocalShape() const;
  Shape GlobalShape() const;
  // The spans of all dimensions in a row.
  std::vector<Span> Spans() const;

  // The global index of the first local position along `dim`.
  int64_t Begin(int dim) const;
  // The global index of each local position along `dim`.
  std::vector<int64_t> GlobalIndices(int dim) const;
  // How far a global index along `dim` moves for each row of the batch; 0 if it has no batch.
  int64_t BatchStride(int dim) const;

  // The same shard in the micro-batch that starts at `first_row`.
  Shard AtRow(int64_t first_row) const;

  bool operator==(const Shard&) const = default;
};

// The copy that takes a shard out of the whole tensor.
StridedCopy CopyOut(const Shard& shard);

Array ExtractShard(const Array& whole, const Shard& shard);
void InsertShard(const Array& local, const Shard& shard, const Array& whole);

// The elements that two shards of one tensor share. Both must have the same factors.
Shard Intersect(const Shard& a, const Shard& b);

// The copy of `part` from a buffer that holds `source` to one that holds `target`. All three must
// have the same factors, and both must contain `part`.
StridedCopy CopyBetween(const Shard& part, const Shard& source, const Shard& target);

}  // namespace partita
