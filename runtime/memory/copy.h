#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/backend.h"

namespace partita {

// A place in a device's memory. Kernels take only the base, which is aligned as operands are.
struct DeviceAddress {
  std::byte* base = nullptr;
  int64_t offset = 0;

  std::byte* get() const { return base + offset; }
};

// Queues a copy within one device, between ranges that do not overlap.
void CopyOnDevice(Backend& backend, DeviceAddress from, DeviceAddress to, int64_t bytes);

}  // namespace partita
