#pragma once

// Products of 32 x 32 tiles, by a whole block. A thread holds one column of kOwnRows adjacent rows,
// so each row of a tile lies in one warp. Every thread of the block must call each function here.

#include <cstdint>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {

inline constexpr int kTile = kWarpSize;
inline constexpr int kOwnRows = kTile * kTile / kBlockSize;
// A slab is the tiles side by side that a block can keep in registers.
inline constexpr int kSlabTiles = 4;
inline constexpr int kSlabWidth = kSlabTiles * kTile;

// Where a matrix lies in an array.
struct Matrix {
  int64_t offset;
  int64_t row_stride;
  int64_t rows;
  int64_t columns;

  __device__ int64_t At(int64_t row, int64_t column) const {
    return offset + row * row_stride + column;
  }
};

struct Tile {
  float own[kOwnRows] = {};
};

struct Slab {
  Tile tiles[kSlabTiles];
};

// The extra column spreads a column's elements over the memory banks.
using SharedTile = float[kTile][kTile + 1];

__device__ inline int OwnRow(int r) { return threadIdx.x / kWarpSize * kOwnRows + r; }

// Elements past the matrix's edges read as zero.
__device__ inline void Fetch(In array, const Matrix& matrix, int64_t first_row,
                             int64_t first_column, SharedTile& tile) {
  const int64_t column = first_column + Lane();
  for (int r = 0; r < kOwnRows; ++r) {
    const int64_t row = first_row + OwnRow(r);
    const bool inside = row < matrix.rows && column < matrix.columns;
    tile[OwnRow(r)][Lane()] = inside ? Load(array, matrix.At(row, column)) : 0.0F;
  }
}

// Element (i, j) is the dot product of a's row a_row + i and b's row b_row + j.
__device__ inline Tile RowDots(In a_array, const Matrix& a, int64_t a_row, In b_array,
                               const Matrix& b, int64_t b_row) {
  __shared__ SharedTile a_tile;
  __shared__ SharedTile b_tile;
  Tile dots;
  for (int64_t column = 0; column < a.columns; column += kTile) {
    Fetch(a_array, a, a_row, column, a_tile);
    Fetch(b_array, b, b_row, column, b_tile);
    __syncthreads();
    for (int t = 0; t < kTile; ++t) {
      for (int r = 0; r < kOwnRows; ++r) dots.own[r] += a_tile[OwnRow(r)][t] * b_tile[Lane()][t];
    }
    __syncthreads();
  }
  return dots;
}

// Adds to `sums` the product of `weights` and the slab of `matrix` that starts at this element.
__device__ inline void AddProduct(const Tile& weights, In array, const Matrix& matrix,
                                  int64_t first_row, int64_t first_column, Slab& sums) {
  __shared__ SharedTile left;
  __shared__ SharedTile right;
  for (int r = 0; r < kOwnRows; ++r) left[OwnRow(r)][Lane()] = weights.own[r];
  for (int s = 0; s < kSlabTiles; ++s) {
    const int64_t column = first_column + s * kTile;
    if (column >= matrix.columns) continue;
    Fetch(array, matrix, first_row, column, right);
    __syncthreads();
    for (int t = 0; t < kTile; ++t) {
      for (int r = 0; r < kOwnRows; ++r) {
        sums.tiles[s].own[r] += left[OwnRow(r)][t] * right[t][Lane()];
      }
    }
    __syncthreads();
  }
}

__device__ inline void ScaleRow(Slab& slab, int r, float factor) {
  for (Tile& tile : slab.tiles) tile.own[r] *= factor;
}

__device__ inline void StoreSlab(const Slab& slab, float factor, Out array, const Matrix& matrix,
                                 int64_t first_row, int64_t first_column) {
  for (int s = 0; s < kSlabTiles; ++s) {
    const int64_t column = first_column + s * kTile + Lane();
    for (int r = 0; r < kOwnRows; ++r) {
      const int64_t row = first_row + OwnRow(r);
      if (row < matrix.rows && column < matrix.columns) {
        Store(array, matrix.At(row, column), factor * slab.tiles[s].own[r]);
      }
    }
  }
}

}  // namespace partita::cuda
