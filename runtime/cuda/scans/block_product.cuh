#pragma once

// Products that one block of threads works out by itself, from device memory to device memory. The
// operands are weighed and summed in float32. Only the tensor cores see them rounded to bf16.

#include <cstdint>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/tensor_cores.cuh"

namespace partita::cuda {

// A factor for each element of a matrix. Along a step of 0, they are all the same.
struct ElementWeights {
  const float* data = nullptr;
  int row_step = 0;
  int column_step = 0;
};

// A view of a matrix of floats. One of its steps is 1.
struct WeighedMatrix {
  In values;  // Null for zeros.
  int64_t first = 0;
  int row_step = 0;
  int column_step = 1;
  ElementWeights weights;
  float factor = 1;

  __device__ static WeighedMatrix Of(const float* data, int row_step) {
    return {{data, DType::kFloat32}, 0, row_step};
  }
  __device__ WeighedMatrix Times(const ElementWeights& by, float times = 1) const {
    return {values, first, row_step, column_step, by, times};
  }
  __device__ WeighedMatrix Transposed() const {
    return {
        values, first, column_step, row_step, {weights.data, weights.column_step, weights.row_step},
        factor};
  }

  __device__ int64_t Place(int row, int column) const {
    return first + int64_t{row} * row_step + int64_t{column} * column_step;
  }
  __device__ float Weight(int row, int column) const {
    if (weights.data == nullptr) return factor;
    return factor * weights.data[row * weights.row_step + column * weights.column_step];
  }
  __device__ float operator()(int row, int column) const {
    return Load(values, Place(row, column)) * Weight(row, column);
  }
};

struct ProductTerm {
  WeighedMatrix left;
  WeighedMatrix right;
  int depth = 0;  // 0 for no term.
};

// result = addend + the terms' products. The result may be the addend. It may also be the right
// factor of a term, if neither `rows` nor the depth is over one tile.
struct ProductSum {
  WeighedMatrix result;  // Not weighed.
  int rows = 0;
  int columns = 0;
  WeighedMatrix addend;
  ProductTerm terms[2];
};

inline constexpr int kProductTile = 64;
inline constexpr int kProductPitch = kProductTile + 4;  // Spreads a column over the banks.

// Fills a tile of shared memory from `row` and `column` on, with zeros past the matrix. All loads
// start before any is used, and neighbouring threads read neighbouring elements.
template <typename T>
__device__ inline void StageTileOf(const WeighedMatrix& matrix, int row, int column, int rows,
                                   int columns, float* tile) {
  constexpr int kLines = kBlockSize / kProductTile;
  constexpr int kEach = kProductTile / kLines;
  const bool by_rows = matrix.column_step == 1;
  const int along = threadIdx.x % kProductTile;
  const int across = threadIdx.x / kProductTile;
  const int r = by_rows ? across : along;
  const int c = by_rows ? along : across;
  const int down = by_rows ? kLines : 0;
  const int right = kLines - down;
  const auto* values = static_cast<const T*>(matrix.values.data);
  T loaded[kEach];
  float weights[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at_row = row + r + i * down;
    const int at_column = column + c + i * right;
    const bool exists = at_row < rows && at_column < columns;
    loaded[i] = exists ? values[matrix.Place(at_row, at_column)] : T(0.0F);
    weights[i] = exists ? matrix.Weight(at_row, at_column) : 0.0F;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    tile[(r + i * down) * kProductPitch + c + i * right] =
        static_cast<float>(loaded[i]) * weights[i];
  }
}

__device__ __attribute__((noinline)) inline void StageTile(WeighedMatrix matrix, int row,
                                                           int column, int rows, int columns,
                                                           float* tile) {
  if (matrix.values.dtype == DType::kFloat32) {
    StageTileOf<float>(matrix, row, column, rows, columns, tile);
  } else if (matrix.values.dtype == DType::kBFloat16) {
    StageTileOf<__nv_bfloat16>(matrix, row, column, rows, columns, tile);
  } else {
    StageTileOf<__half>(matrix, row, column, rows, columns, tile);
  }
}

__device__ inline NarrowSquare<__nv_bfloat16> RoundedSquare(const float* corner) {
  Square square;
#pragma unroll
  for (int e = 0; e < Square::kHeld; ++e)
    square.at[e] = corner[Square::Row(e) * kProductPitch + Square::Column(e)];
  return NarrowSquare<__nv_bfloat16>::Of(square);
}

// Adds 16 rows of `left` times the transpose of 16 rows of `right`, over 16 columns of each.
__device__ inline void AddSquareProduct(Square& sums, const float* left, const float* right,
                                        bool on_tensor_cores) {
  if (on_tensor_cores) {
    const NarrowSquare<__nv_bfloat16> a = RoundedSquare(left);
    const NarrowSquare<__nv_bfloat16> b = RoundedSquare(right);
    const uint32_t first_rows[2] = {b.pairs[0], b.pairs[2]};
    const uint32_t last_rows[2] = {b.pairs[1], b.pairs[3]};
    Mma<__nv_bfloat16>(sums.at, a.pairs, first_rows);
    Mma<__nv_bfloat16>(sums.at + 4, a.pairs, last_rows);
    return;
  }
#pragma unroll 4
  for (int k = 0; k < kSquareSide; ++k) {
#pragma unroll
    for (int e = 0; e < Square::kHeld; ++e) {
      sums.at[e] +=
          left[Square::Row(e) * kProductPitch + k] * right[Square::Column(e) * kProductPitch + k];
    }
  }
}

// The whole block calls this, and sees the result afterwards. Each warp sums two squares of a tile.
__device__ __attribute__((noinline)) inline void BlockProduct(const ProductSum& sum,
                                                              bool on_tensor_cores) {
  __shared__ float left[kProductTile * kProductPitch];
  __shared__ float right[kProductTile * kProductPitch];  // Transposed.
  const int warp = threadIdx.x / kWarpSize;
  const int own_row = warp / 2 * kSquareSide;
  const int own_column = warp % 2 * 2 * kSquareSide;
  const Out result = {const_cast<void*>(sum.result.values.data), sum.result.values.dtype};
  for (int row = 0; row < sum.rows; row += kProductTile) {
    for (int column = 0; column < sum.columns; column += kProductTile) {
      Square sums[2];
#pragma unroll 1
      for (const ProductTerm& term : sum.terms) {
        for (int done = 0; done < term.depth; done += kProductTile) {
          StageTile(term.left, row, done, sum.rows, term.depth, left);
          StageTile(term.right.Transposed(), column, done, sum.columns, term.depth, right);
          __syncthreads();
          for (int k = 0; k < kProductTile && done + k < term.depth; k += kSquareSide) {
#pragma unroll
            for (int s = 0; s < 2; ++s) {
              const int first = own_column + s * kSquareSide;
              if (row + own_row >= sum.rows || column + first >= sum.columns) continue;
              AddSquareProduct(sums[s], left + own_row * kProductPitch + k,
                               right + first * kProductPitch + k, on_tensor_cores);
            }
          }
          __syncthreads();
        }
      }
      // All of the addend is read first, since the compiler must take it that a store changes it.
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
#pragma unroll
        for (int e = 0; e < 2 * Square::kHeld; ++e) {
          const int s = e / Square::kHeld;
          const int i = row + own_row + Square::Row(e % Square::kHeld);
          const int j = column + own_column + s * kSquareSide + Square::Column(e % Square::kHeld);
          if (i >= sum.rows || j >= sum.columns) continue;
          float& value = sums[s].at[e % Square::kHeld];
          if (pass == 0 && sum.addend.values.data != nullptr) value += sum.addend(i, j);
          if (pass == 1) Store(result, sum.result.Place(i, j), value);
        }
      }
    }
  }
  __syncthreads();
}

}  // namespace partita::cuda
