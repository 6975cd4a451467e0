#pragma once

#include <cstdint>
#include <memory>

#include "runtime/backend.h"

namespace partita {

// All of a back end but its kernels, for one that works in the host's memory and runs each kernel
// as it is called.
class HostBackend : public Backend {
 public:
  // Pages stay untouched, so each lands on the NUMA node of the thread that first writes it.
  DeviceMemory Allocate(int64_t bytes) override;
  // The process's peak resident size.
  int64_t PeakBytes() override;

  void Upload(const void* host, void* device, int64_t bytes) override;
  void Download(const void* device, void* host, int64_t bytes) override;
  void Synchronize() override {}
};

}  // namespace partita
