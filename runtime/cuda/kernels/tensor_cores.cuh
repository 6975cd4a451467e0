#pragma once

// Products of squares of 16 x 16 elements, which a warp holds between its lanes. The layouts are
// those of the PTX manual, under "Matrix Fragments for mma.m16n8k16" and "ldmatrix".

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {

// Whoever runs the kernels on a host provides these four instructions.
#ifdef __CUDACC__

template <typename T>
__device__ inline void Mma(float* sums, const uint32_t* a, const uint32_t* b) {
#define PARTITA_MMA(type)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    PARTITA_MMA("f16");
  } else {
    PARTITA_MMA("bf16");
  }
#undef PARTITA_MMA
}

template <bool kTransposed>
__device__ inline void LoadMatrices(uint32_t* pairs, const void* shared_row) {
  const uint32_t address = __cvta_generic_to_shared(shared_row);
#define PARTITA_LDMATRIX(form)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])        \
               : "r"(address))
  if constexpr (kTransposed) {
    PARTITA_LDMATRIX(".trans");
  } else {
    PARTITA_LDMATRIX("");
  }
#undef PARTITA_LDMATRIX
}

// Of 16 bytes into shared memory. Unless they are `wanted`, nothing is read and they become zeros.
__device__ inline void StartCopy(void* shared, const void* global, bool wanted) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(wanted ? 16 : 0));
}

// This thread's own.
__device__ inline void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif

inline constexpr int kSquareSide = 16;

// A lane's 8 elements of a square. They lie in two rows, which it shares with three neighbours.
struct Square {
  static constexpr int kHeld = 8;

  __device__ static constexpr int HalfOf(int e) { return e / 2 % 2; }
  __device__ static int RowOfHalf(int half) { return Lane() / 4 + 8 * half; }
  __device__ static int Row(int e) { return RowOfHalf(HalfOf(e)); }
  __device__ static int FirstColumn() { return Lane() % 4 * 2; }
  __device__ static constexpr int ColumnStep(int e) { return e % 2 + e / 4 * 8; }
  __device__ static int Column(int e) { return FirstColumn() + ColumnStep(e); }

  float at[kHeld] = {};
};

// The same in a 16-bit type. Pair p has the elements 2p and 2p + 1.
template <typename T>
struct NarrowSquare {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ static NarrowSquare Of(const Square& wide) {
    NarrowSquare narrow;
#pragma unroll
    for (int p = 0; p < Square::kHeld / 2; ++p) {
      Pair pair;
      if constexpr (std::is_same_v<T, __half>) {
        pair = __floats2half2_rn(wide.at[2 * p], wide.at[2 * p + 1]);
      } else {
        pair = __floats2bfloat162_rn(wide.at[2 * p], wide.at[2 * p + 1]);
      }
      memcpy(&narrow.pairs[p], &pair, sizeof(pair));
    }
    return narrow;
  }

  __device__ float operator[](int e) const {
    Pair pair;
    memcpy(static_cast<void*>(&pair), &pairs[e / 2], sizeof(pair));
    return static_cast<float>(e % 2 == 0 ? pair.x : pair.y);
  }

  uint32_t pairs[Square::kHeld / 2];
};

// Adds `left` times a square in shared memory, or times that square's transpose.
template <bool kByTranspose, typename T>
__device__ inline void AddProduct(Square& sums, const NarrowSquare<T>& left, const T* corner,
                                  int pitch) {
  const int lane = Lane();
  const int row = kByTranspose ? lane % 8 + lane / 16 * 8 : lane % 16;
  const int column = (kByTranspose ? lane / 8 % 2 : lane / 16) * 8;
  uint32_t right[4];
  LoadMatrices<!kByTranspose>(right, corner + row * pitch + column);
  Mma<T>(sums.at, left.pairs, right);
  Mma<T>(sums.at + 4, left.pairs, right + 2);
}

// Over the four lanes that share a row.
template <typename Combiner>
__device__ inline float AlongRow(float value, const Combiner& combine) {
  value = combine(value, FromPartner(value, 1));
  return combine(value, FromPartner(value, 2));
}

__device__ inline float RowSum(float value) {
  return AlongRow(value, [](float a, float b) { return a + b; });
}

}  // namespace partita::cuda
