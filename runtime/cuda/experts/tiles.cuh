#pragma once

// How a block multiplies one square tile of a product. A *line* is a row of the left factor or a
// column of the right one, and the *depth* is the direction of the sums.

#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/kernels/tensor_cores.cuh"

namespace partita::cuda {

inline constexpr int kTileSide = 128;

// A factor, from the tile's first line on. Past its lines and its depth, it reads as zeros.
template <typename T>
struct TileFactor {
  const T* data;
  int lines;
  int depth;
  int pitch;
};

// One step's part of a factor in shared memory. It lies as the factor does, whose neighbours in
// memory are either `kAlongDepth` or along the lines.
template <typename T, bool kAlongDepth>
struct alignas(16) TilePanel {
  static constexpr int kPack = 16 / sizeof(T);
  // Two factors of two steps then fit the 48 KiB that a block may have without asking.
  static constexpr int kDepth = 4 * kPack;
  static constexpr int kRows = kAlongDepth ? kTileSide : kDepth;
  static constexpr int kColumns = kAlongDepth ? kDepth : kTileSide;
  static constexpr int kPitch = kColumns + kPack;  // So that eight rows lie in different banks.

  __device__ void StartFetch(const TileFactor<T>& factor, int step) {
    constexpr int kPacks = kColumns / kPack;
    const int first = step * kDepth;
    const T* corner = factor.data + (kAlongDepth ? first : int64_t{first} * factor.pitch);
    const int rows = kAlongDepth ? factor.lines : factor.depth - first;
    const int columns = kAlongDepth ? factor.depth - first : factor.lines;
    if (factor.pitch % kPack != 0) return FetchElements(corner, rows, columns, factor.pitch);
    const int column = threadIdx.x % kPacks * kPack;
#pragma unroll
    for (int down = 0; down < kRows; down += kBlockSize / kPacks) {
      const int row = threadIdx.x / kPacks + down;
      StartCopy(&elements[row * kPitch + column], corner + int64_t{row} * factor.pitch + column,
                row < rows && column < columns);
    }
  }

  // For rows that do not begin at multiples of 16 bytes.
  __device__ void FetchElements(const T* corner, int rows, int columns, int pitch) {
    const int column = threadIdx.x % kColumns;
#pragma unroll 4
    for (int row = threadIdx.x / kColumns; row < kRows; row += kBlockSize / kColumns) {
      elements[row * kPitch + column] =
          row < rows && column < columns ? corner[int64_t{row} * pitch + column] : T(0.0F);
    }
  }

  __device__ const T& At(int line, int depth) const {
    return elements[kAlongDepth ? line * kPitch + depth : depth * kPitch + line];
  }

  // A lane's part of a square, in the order in which Mma takes a left or a right factor.
  template <bool kIsLeft>
  __device__ void LoadSquare(uint32_t* pairs, int line, int depth) const {
    const int quarter = Lane() / 8;
    line += 8 * (kIsLeft ? quarter % 2 : quarter / 2);
    depth += 8 * (kIsLeft ? quarter / 2 : quarter % 2);
    (kAlongDepth ? line : depth) += Lane() % 8;
    LoadMatrices</*kTransposed=*/!kAlongDepth>(pairs, &At(line, depth));
  }

  T elements[kRows * kPitch];
};

// A tile's sums, on the tensor cores. Each warp holds 4 x 2 squares.
template <typename T, bool kLeftAlongDepth, bool kRightAlongDepth>
struct TileSums {
  static constexpr int kDown = 4;
  static constexpr int kAcross = 2;
  static constexpr int kWarpsAcross = kTileSide / (kAcross * kSquareSide);

  __device__ static int FirstRow() {
    return threadIdx.x / kWarpSize / kWarpsAcross * kDown * kSquareSide;
  }
  __device__ static int FirstColumn() {
    return threadIdx.x / kWarpSize % kWarpsAcross * kAcross * kSquareSide;
  }

  __device__ void Add(const TilePanel<T, kLeftAlongDepth>& left,
                      const TilePanel<T, kRightAlongDepth>& right) {
#pragma unroll
    for (int depth = 0; depth < left.kDepth; depth += kSquareSide) {
      uint32_t rights[kAcross][4];
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        right.template LoadSquare<false>(rights[j], FirstColumn() + j * kSquareSide, depth);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        uint32_t lefts[4];
        left.template LoadSquare<true>(lefts, FirstRow() + i * kSquareSide, depth);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          Mma<T>(squares[i][j].at, lefts, rights[j]);
          Mma<T>(squares[i][j].at + 4, lefts, rights[j] + 2);
        }
      }
    }
  }

  // Calls visit(row, column, sum, the next column's sum) for each of the thread's even columns.
  template <typename Visitor>
  __device__ void ForEachPair(const Visitor& visit) const {
#pragma unroll
    for (int s = 0; s < kDown * kAcross; ++s) {
      const Square& square = squares[s / kAcross][s % kAcross];
#pragma unroll
      for (int e = 0; e < Square::kHeld; e += 2) {
        visit(FirstRow() + s / kAcross * kSquareSide + Square::Row(e),
              FirstColumn() + s % kAcross * kSquareSide + Square::Column(e), square.at[e],
              square.at[e + 1]);
      }
    }
  }

  Square squares[kDown][kAcross];
};

// The same in float32, which the tensor cores would round. Each thread holds 8 rows of 4 pairs.
template <bool kLeftAlongDepth, bool kRightAlongDepth>
struct TileSums<float, kLeftAlongDepth, kRightAlongDepth> {
  static constexpr int kHeld = 8;
  static constexpr int kThreadsAcross = kTileSide / kHeld;

  // Where a thread's line lies, from its first.
  __device__ static constexpr int Step(int i) { return i / 2 * 2 * kThreadsAcross + i % 2; }
  // A warp spans 4 x 8 threads, and not 2 x 16, so that fewer of its lines share a bank.
  __device__ static int FirstRow() { return (threadIdx.x / 64 * 4 + Lane() / 8) * 2; }
  __device__ static int FirstColumn() { return (threadIdx.x / 32 % 2 * 8 + Lane() % 8) * 2; }

  __device__ void Add(const TilePanel<float, kLeftAlongDepth>& left,
                      const TilePanel<float, kRightAlongDepth>& right) {
#pragma unroll 2
    for (int depth = 0; depth < left.kDepth; ++depth) {
      float rights[kHeld];
#pragma unroll
      for (int j = 0; j < kHeld; ++j) rights[j] = right.At(FirstColumn() + Step(j), depth);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const float value = left.At(FirstRow() + Step(i), depth);
#pragma unroll
        for (int j = 0; j < kHeld; ++j) sums[i][j] += value * rights[j];
      }
    }
  }

  template <typename Visitor>
  __device__ void ForEachPair(const Visitor& visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int j = 0; j < kHeld; j += 2)
        visit(FirstRow() + Step(i), FirstColumn() + Step(j), sums[i][j], sums[i][j + 1]);
    }
  }

  float sums[kHeld][kHeld] = {};
};

}  // namespace partita::cuda
