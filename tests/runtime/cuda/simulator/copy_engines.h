#pragma once

// Copies to and from pinned memory are the one kind of work that does not run as it is launched. A
// real one may happen at any time until it is awaited. So its target is spoiled at once, and its
// source is read only when something waits for it.

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace partita::simulator {

enum class Pinning : uint8_t {
  kNone,
  kPinned,
  // From cudaHostAlloc. The simulator cannot tell what a kernel touches, so a copy of such memory
  // must follow all kernels that were launched before it.
  kAfterKernels,
};

void Pin(const void* data, size_t bytes, Pinning pinning);
void Unpin(const void* data);
Pinning PinningOf(const void* address);

void BeginCopy(const CUstream_st* stream, void* target, const void* source, size_t bytes);
// How many the calling thread has begun.
int64_t CopiesBegun();
// Those of the first `begun` that are on this stream.
void FinishCopies(const CUstream_st* stream, int64_t begun = CopiesBegun());
void FinishAllCopies();

}  // namespace partita::simulator
