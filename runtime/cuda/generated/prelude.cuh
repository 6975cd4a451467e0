#pragma once

// What generated kernels are written with. Its text is built into the library, for NVRTC.

#include "ops_info/ops/philox.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cuda/generated/arguments.h"

namespace partita::cuda {

// The stored types, by the names that NameOf gives them.
namespace stored {

using float32 = float;
struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};

}  // namespace stored

__device__ inline float Widen(float x) { return x; }
__device__ inline float Widen(bool x) { return x ? 1 : 0; }
__device__ inline float Widen(stored::bfloat16 x) {
  return __uint_as_float(uint32_t{x.bits} << 16);
}
__device__ inline void Narrow(float x, float& y) { y = x; }
__device__ inline void Narrow(float x, bool& y) { y = x != 0; }

// The toolkit's headers for these types need not be there when partita runs.
#ifdef __CUDACC_RTC__
__device__ inline float Widen(stored::float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
__device__ inline void Narrow(float x, stored::float16& y) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}
__device__ inline void Narrow(float x, stored::bfloat16& y) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}
#else
// Whoever runs the kernels on a host provides these three functions.
inline float Widen(stored::float16 x) { return FromFloat16(x.bits); }
inline void Narrow(float x, stored::float16& y) { y.bits = ToFloat16(x); }
inline void Narrow(float x, stored::bfloat16& y) { y.bits = ToBFloat16(x); }
#endif

// The alignment lets the compiler move a pack in one or two instructions.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  T element[kWidth];
};

// Reads kWidth neighbours, or else one element for all.
template <typename T, bool kNeighbours, int kWidth, typename Index>
__device__ inline void Load(const void* data, Index offset, float (&x)[kWidth]) {
  using Loaded = Pack<T, kNeighbours ? kWidth : 1>;
  const Loaded pack = *reinterpret_cast<const Loaded*>(static_cast<const T*>(data) + offset);
#pragma unroll
  for (int e = 0; e < kWidth; ++e) x[e] = Widen(pack.element[kNeighbours ? e : 0]);
}

template <typename T, int kWidth, typename Index>
__device__ inline void Store(void* data, Index offset, const float (&x)[kWidth]) {
  Pack<T, kWidth> pack;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) Narrow(x[e], pack.element[e]);
  *reinterpret_cast<Pack<T, kWidth>*>(static_cast<T*>(data) + offset) = pack;
}

// Which of the neighbours from `position` on dropout keeps. They lie in one run, and in as few of
// Philox's groups of four as they can.
template <int kWidth, typename Index>
__device__ inline void DrawMask(const GeneratedArguments& a, const void* random_key, Index position,
                                bool (&kept)[kWidth]) {
  const uint64_t* key = static_cast<const uint64_t*>(random_key);
  const uint64_t index = a.first + key[2] * a.batch_pitch + position / Index(a.run) * a.run_pitch +
                         position % Index(a.run);
#pragma unroll
  for (int e = 0; e < kWidth; e += 4) {
    const PhiloxWords words = RandomWords(key[0], key[1], a.stream, (index + e) / 4);
#pragma unroll
    for (int w = 0; w < 4 && w < kWidth; ++w) {
      kept[e + w] = words.word[kWidth >= 4 ? w : (index + w) % 4] >= a.threshold;
    }
  }
}

// Adds up the sums of the threads that share columns, in a fixed order, and stores them in
// `totals`, which has room for `count`. All of a block's threads must call it.
template <typename T, int kWidth>
__device__ inline void StoreBlockSums(const float (&sums)[kWidth], int lanes, T* totals,
                                      int64_t count) {
  __shared__ float shared[kGeneratedThreads * kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) shared[threadIdx.x * kWidth + e] = sums[e];
  __syncthreads();
  for (int column = threadIdx.x; column < lanes * kWidth && column < count;
       column += kGeneratedThreads) {
    float total = 0;
    for (int slot = 0; slot < kGeneratedThreads / lanes; ++slot) {
      total += shared[slot * lanes * kWidth + column];
    }
    Narrow(total, totals[column]);
  }
  __syncthreads();
}

// Adds up the bands of one summed result.
template <typename T>
__device__ inline void FinishSums(const GeneratedArguments& a, int summed, void* result) {
  const float* partial = a.partial_sums + summed * a.bands * a.columns;
  for (int64_t first = int64_t{blockIdx.x} * kFinishedColumns; first < a.columns;
       first += int64_t{gridDim.x} * kFinishedColumns) {
    const int64_t column = first + threadIdx.x % kFinishedColumns;
    float sum[1] = {};
    for (int64_t band = threadIdx.x / kFinishedColumns; band < a.bands && column < a.columns;
         band += kGeneratedThreads / kFinishedColumns) {
      sum[0] += partial[band * a.columns + column];
    }
    StoreBlockSums(sum, kFinishedColumns, static_cast<T*>(result) + first, a.columns - first);
  }
}

}  // namespace partita::cuda
