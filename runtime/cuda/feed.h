#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "runtime/backend.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// A batch goes from pinned memory to `landing` on a stream of its own, as soon as the step before
// has taken its last part from there. `landing` holds FeedBytes.
std::unique_ptr<Feed> MakePinnedFeed(const Device& device, std::span<const int64_t> part_bytes,
                                     DeviceMemory landing);
int64_t FeedBytes(std::span<const int64_t> part_bytes);

}  // namespace partita::cuda
