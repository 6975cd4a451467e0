#pragma once

// Sums within and across the teams of a block, each in a fixed order. A team is a power of two of
// adjacent threads. All of the block's threads must make these calls.

#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {

// Every member of a team gets its results.
template <int kThreads = kBlockSize, typename T, int kCount, typename Combiner>
__device__ inline void TeamReduce(T (&values)[kCount], int team_size, const Combiner& combine) {
  for (int distance = 1; distance < team_size && distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (T& value : values) value = combine(value, FromPartner(value, distance));
  }
  if (team_size <= kWarpSize) return;
  __shared__ T of_warps[kCount][kThreads / kWarpSize];
  const int first = (threadIdx.x & -team_size) / kWarpSize;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (Lane() == 0) of_warps[i][threadIdx.x / kWarpSize] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = of_warps[i][first];
#pragma unroll 1
  for (int warp = first + 1; warp < first + team_size / kWarpSize; ++warp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], of_warps[i][warp]);
  }
  __syncthreads();
}

template <int kThreads = kBlockSize, typename T, int kCount>
__device__ inline void TeamSums(T (&values)[kCount], int team_size) {
  TeamReduce<kThreads>(values, team_size, [](T a, T b) { return a + b; });
}

// Member m of each team has sums for the columns from m * kSize on. Calls take(column, total) once
// for each column.
template <int kSize, typename Taker>
__device__ inline void AddUpTeams(const float (&sums)[kSize], int team_size, const Taker& take) {
  __shared__ float of_threads[kBlockSize * kSize];
#pragma unroll
  for (int e = 0; e < kSize; ++e) of_threads[threadIdx.x * kSize + e] = sums[e];
  __syncthreads();
  const int columns = team_size * kSize;
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += kBlockSize) {
    float total = 0;
    for (int at = column; at < kBlockSize * kSize; at += columns) total += of_threads[at];
    take(column, total);
  }
  __syncthreads();
}

}  // namespace partita::cuda
