#pragma once

// Lets a host compiler build the .cu files. A block's threads take turns on the calling thread,
// and each runs until it reaches a barrier, so a missing barrier shows as a wrong value.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <array>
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

using Offer = std::array<uint32_t, 6>;
// Waits for the whole warp, and gives what each lane offered. That lasts until the next call.
const std::array<Offer, 32>& ShareWithWarp(const Offer& offer);

template <typename T>
Offer OfferOf(const T& value) {
  Offer offer = {};
  std::memcpy(offer.data(), &value, sizeof(T));
  return offer;
}

template <typename T>
T Shuffle(unsigned mask, T value, int distance) {
  std::memcpy(&value, ShareWithWarp(OfferOf(value))[threadIdx.x % 32 ^ distance].data(), sizeof(T));
  return value;
}

// A copy into shared memory spoils its target at once, and fills it only when it is awaited.
void StartCopy(void* shared, const void* global, bool wanted);
void AwaitCopies();

// For the switch of that handle, in the graph that is running.
void SetConditional(cudaGraphConditionalHandle handle, unsigned value);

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
#define cudaGraphSetConditional partita::simulator::SetConditional
#define cudaLaunchKernelEx partita::simulator::Launch
