#pragma once

// How the kernels of attention in tiles move a head's rows. A block owns 64 rows, of queries or of
// keys, and each warp holds 16 of those in registers. The other side's rows pass through shared
// memory, a step at a time.

#include "runtime/cuda/kernels/tensor_cores.cuh"

namespace partita::cuda {

inline constexpr int kTileThreads = 128;
inline constexpr int kOwnedRows = kTileThreads / kWarpSize * kSquareSide;

// One head of an operand. Past its rows and its width, it reads as zeros.
template <typename T>
struct HeadMatrix {
  __device__ HeadMatrix(const void* all, int item, int head, int64_t rows, int64_t width,
                        int64_t pitch)
      : data(static_cast<T*>(const_cast<void*>(all)) + item * rows * pitch + head * width),
        rows(rows),
        width(width),
        pitch(pitch) {}

  __device__ bool Has(int row, int column) const { return row < rows && column < width; }
  __device__ T* At(int row, int column) const { return data + int64_t{row} * pitch + column; }

  T* data;
  int rows;
  int width;
  int pitch;
};

// A warp's 16 rows of a head.
template <typename T, int kWidth>
struct HeldFactor {
  static constexpr int kSquares = kWidth / kSquareSide;

  __device__ HeldFactor(const HeadMatrix<T>& matrix, int first_row) {
#pragma unroll
    for (int s = 0; s < kSquares; ++s) {
#pragma unroll
      for (int e = 0; e < Square::kHeld; e += 2) {
        const int row = first_row + Square::Row(e);
        const int column = s * kSquareSide + Square::Column(e);
        squares[s].pairs[e / 2] = matrix.Has(row, column)
                                      ? *reinterpret_cast<const uint32_t*>(matrix.At(row, column))
                                      : 0;
      }
    }
  }

  NarrowSquare<T> squares[kSquares];
};

// The same, for a result.
template <int kWidth>
struct HeldSums {
  static constexpr int kSquares = kWidth / kSquareSide;

  // By a factor for each of the lane's two rows.
  __device__ void Scale(float upper, float lower) {
#pragma unroll
    for (Square& square : squares) {
#pragma unroll
      for (int e = 0; e < Square::kHeld; ++e) square.at[e] *= Square::HalfOf(e) ? lower : upper;
    }
  }

  template <typename T>
  __device__ void Store(const HeadMatrix<T>& matrix, int first_row) const {
#pragma unroll
    for (int s = 0; s < kSquares; ++s) {
      const NarrowSquare<T> narrow = NarrowSquare<T>::Of(squares[s]);
#pragma unroll
      for (int e = 0; e < Square::kHeld; e += 2) {
        const int row = first_row + Square::Row(e);
        const int column = s * kSquareSide + Square::Column(e);
        if (!matrix.Has(row, column)) continue;
        *reinterpret_cast<uint32_t*>(matrix.At(row, column)) = narrow.pairs[e / 2];
      }
    }
  }

  Square squares[kSquares];
};

// One step's rows in shared memory. A *part* is 16 of them.
template <typename T, int kWidth>
struct alignas(16) PassingRows {
  // Two operands of two steps then fit the 48 KiB that a block may have without asking.
  static constexpr int kRows = 4096 / kWidth;
  static constexpr int kParts = kRows / kSquareSide;
  static constexpr int kPack = 8;
  static constexpr int kPitch = kWidth + kPack;  // So that eight rows lie in different banks.

  __device__ static int StepsOver(int rows) { return (rows + kRows - 1) / kRows; }

  __device__ void StartFetch(const HeadMatrix<T>& matrix, int first_row) {
    constexpr int kPacks = kWidth / kPack;
    const int row = threadIdx.x / kPacks;
    const int column = threadIdx.x % kPacks * kPack;
    const T* source = matrix.At(first_row + row, column);
    const int left = column < matrix.width ? matrix.rows - first_row - row : 0;
#pragma unroll
    for (int down = 0; down < kRows; down += kTileThreads / kPacks) {
      StartCopy(&elements[(row + down) * kPitch + column], source + down * matrix.pitch,
                down < left);
    }
  }

  // Of each held row with each of the part's.
  __device__ Square Dots(const HeldFactor<T, kWidth>& held, int part) const {
    Square dots;
#pragma unroll
    for (int s = 0; s < held.kSquares; ++s) {
      AddProduct</*kByTranspose=*/true>(dots, held.squares[s], Corner(part, s), kPitch);
    }
    return dots;
  }

  __device__ void AddWeighted(HeldSums<kWidth>& sums, const Square& weights, int part) const {
    const NarrowSquare<T> narrow = NarrowSquare<T>::Of(weights);
#pragma unroll
    for (int s = 0; s < sums.kSquares; ++s) {
      AddProduct</*kByTranspose=*/false>(sums.squares[s], narrow, Corner(part, s), kPitch);
    }
  }

  __device__ const T* Corner(int part, int square) const {
    return &elements[(part * kPitch + square) * kSquareSide];
  }

  T elements[kRows * kPitch];
};

// Calls use(step, stage) for each step, after fetch(step, stage) has filled that stage. The next
// step's fetch is under way meanwhile.
template <typename Stage, typename Fetch, typename Use>
__device__ inline void ForEachStep(int steps, Stage (&stages)[2], const Fetch& fetch,
                                   const Use& use) {
#pragma unroll 1
  for (int step = -1; step < steps; ++step) {
    AwaitCopies();
    __syncthreads();
    if (step + 1 < steps) fetch(step + 1, stages[(step + 1) & 1]);
    if (step >= 0) use(step, stages[step & 1]);
  }
}

}  // namespace partita::cuda
