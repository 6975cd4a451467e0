#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

// A matrix of f32, by its first element and the distance between its rows.
struct Tile {
  float* data = nullptr;
  int64_t stride = 0;

  float* Row(int64_t row) const { return data + row * stride; }
  Tile From(int64_t row, int64_t column = 0) const { return {Row(row) + column, stride}; }
};

struct ConstTile {
  const float* data = nullptr;
  int64_t stride = 0;

  ConstTile() = default;
  ConstTile(const float* data, int64_t stride) : data(data), stride(stride) {}
  ConstTile(Tile tile) : data(tile.data), stride(tile.stride) {}  // NOLINT: as for pointers.

  const float* Row(int64_t row) const { return data + row * stride; }
  ConstTile From(int64_t row, int64_t column = 0) const { return {Row(row) + column, stride}; }
};

// A product runs fastest on multiples of these, which it sums in registers.
inline constexpr int64_t kPanelRows = 6;
inline constexpr int64_t kPanelColumns = 64;

// Whole vectors, and an odd number of cache lines, so that a column spreads over the cache's sets.
constexpr int64_t SpreadStride(int64_t columns) {
  return ((columns + kMaxLanes - 1) / kMaxLanes | 1) * kMaxLanes;
}

// A block that is needed soon. Products prefetch it a little at a time, and note their progress.
struct Lookahead {
  // The multiply-adds from one round of prefetches to the next, in the widest panels.
  static constexpr int64_t kRoundSteps = 32;
  static constexpr int64_t kRoundWork = kRoundSteps * kPanelRows * kPanelColumns;
  static constexpr int64_t kLine = 16;  // The floats in a cache line.

  Lookahead() = default;
  // Paced to end within `work` multiply-adds.
  Lookahead(ConstTile block, int64_t rows, int64_t columns, int64_t work)
      : rest(block),
        rows(rows),
        columns(columns),
        lines_in_round(std::min<int64_t>(rows * columns / kLine * kRoundWork / work + 1, 32)) {}

  ConstTile rest;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t column = 0;
  int64_t lines_in_round = 0;
};

// c[m,n] = a[m,k] * b[k,n] + addend[m,n] + bias[n]. Each element's sum has one order, whatever m
// and n are. `b` should fit the second-level cache, and its rows are read to a whole vector.
struct Product {
  ConstTile a;
  ConstTile b;
  Tile c;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;              // `a` holds [k,m].
  int64_t panel_stride = kPanelColumns;  // From a column of `b` to the one kPanelColumns further.
  ConstTile addend;                      // Null for none. It may be `c`.
  const float* bias = nullptr;
  // With any, the rows of `a`, `addend` and `c` are prefetched too.
  std::span<Lookahead> lookaheads;
  bool has_native_panels = false;  // NativePanelColumns() takes the place of kPanelColumns.
};

// The columns that this processor sums at once, or kMaxLanes if that is more. Panels of just that
// width are read from end to end, which is a tenth faster under AVX2.
int64_t NativePanelColumns();

void Multiply(const Product& product);

}  // namespace partita::cpu::simd
