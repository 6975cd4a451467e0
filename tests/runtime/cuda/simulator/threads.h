#pragma once

// Lets a host compiler build the .cu files. A block's threads take turns on the calling thread,
// and each runs until it reaches a barrier, so a missing barrier shows as a wrong value.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <functional>

inline thread_local dim3 threadIdx;
inline thread_local dim3 blockIdx;
inline thread_local dim3 gridDim;

namespace partita::simulator {

// Throws if threads wait at a barrier that others never reach.
cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

void SyncBlock();
uint64_t SwapWithPartner(uint64_t bits, int distance);

template <typename T>
T Shuffle(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = SwapWithPartner(bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename Kernel, typename... Args>
cudaError_t Launch(const cudaLaunchConfig_t* config, Kernel* kernel, const Args&... args) {
  return RunGrid(*config, [=] { kernel(args...); });
}

}  // namespace partita::simulator

#undef __shared__
#undef __launch_bounds__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __syncthreads partita::simulator::SyncBlock
#define __shfl_xor_sync partita::simulator::Shuffle
#define cudaLaunchKernelEx partita::simulator::Launch
