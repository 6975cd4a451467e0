#pragma once

// The three ways in which kernels spread over the GPU: a thread, a warp or a block for each item.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "graph/reduction.h"
#include "ops_info/ops/scalar_functions.h"
#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockSize = 256;

template <int kTeamSize>
inline constexpr int kBlockSizeFor = kTeamSize > kBlockSize ? kTeamSize : kBlockSize;

// Each team of adjacent threads takes items in turn. All of a team's threads make the same calls.
template <int kTeamSize, int kResident, typename Body>
__global__ void __launch_bounds__(kBlockSizeFor<kTeamSize>, kResident)
    RunTeams(int64_t count, const __grid_constant__ Body body) {
  constexpr int64_t kTeams = kBlockSizeFor<kTeamSize> / kTeamSize;
  for (int64_t item = blockIdx.x * kTeams + (kTeams == 1 ? 0 : threadIdx.x / kTeamSize);
       item < count; item += gridDim.x * kTeams) {
    body(item);
  }
}

// Unless it is 0, the compiler leaves registers for `kResident` blocks on a multiprocessor.
template <int kTeamSize, int kResident = 0, typename Body>
void LaunchTeams(cudaStream_t stream, int64_t count, const Body& body) {
  constexpr int64_t kTeams = kBlockSizeFor<kTeamSize> / kTeamSize;
  constexpr int64_t kMostBlocks = 1 << 20;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::clamp<int64_t>((count + kTeams - 1) / kTeams, 1, kMostBlocks));
  config.blockDim = dim3(kBlockSizeFor<kTeamSize>);
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, RunTeams<kTeamSize, kResident, Body>, count, body),
        "starting a kernel");
}

template <typename Body>
void ThreadForEach(cudaStream_t stream, int64_t count, const Body& body) {
  LaunchTeams<1>(stream, count, body);
}

template <typename Body>
void WarpForEach(cudaStream_t stream, int64_t count, const Body& body) {
  LaunchTeams<kWarpSize>(stream, count, body);
}

template <typename Body>
void BlockForEach(cudaStream_t stream, int64_t count, const Body& body) {
  LaunchTeams<kBlockSize>(stream, count, body);
}

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }

// The value of the lane whose number differs from this one's in the bit `distance`.
template <typename T>
__device__ inline T FromPartner(T value, int distance) {
  return __shfl_xor_sync(0xffffffff, value, distance);
}

template <typename T>
__device__ inline T Combine(Reduction reduction, T a, T b) {
  if (reduction == Reduction::kSum) return scalar::Add(a, b);
  return reduction == Reduction::kMax ? scalar::Max(a, b) : scalar::Min(a, b);
}

// The whole warp must call these, and every lane gets the result.
template <typename T>
__device__ inline T WarpReduce(Reduction reduction, T value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = Combine(reduction, value, FromPartner(value, distance));
  }
  return value;
}

__device__ inline float WarpSum(float value) { return WarpReduce(Reduction::kSum, value); }
__device__ inline float WarpMax(float value) { return WarpReduce(Reduction::kMax, value); }

}  // namespace partita::cuda
