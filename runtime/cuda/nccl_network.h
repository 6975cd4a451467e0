#pragma once

#include <nccl.h>

#include <map>
#include <span>
#include <vector>

#include "runtime/backend.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/watchdog.h"

namespace partita::cuda {

// All of a rank's NCCL communicators: one of all ranks, and those split from it. Groups with the
// same ranks share one. All ranks must make, extend and end theirs together.
class NcclNetwork final : public Connections {
 public:
  NcclNetwork(Device& device, const World& world);
  NcclNetwork(const NcclNetwork&) = delete;
  NcclNetwork& operator=(const NcclNetwork&) = delete;
  ~NcclNetwork() override;

  // Makes the communicators and links that it lacks, so that no step has to.
  void Extend(World& world, std::span<const GroupUse> uses);

 private:
  void MakeParent(World& world);
  void Split(World& world, std::span<const GroupUse> uses);
  void Adopt(const std::vector<int>& ranks, ncclComm_t comm);
  void Link(const GroupUse& use);

  Device& device_;
  const int rank_;
  Owned<int64_t*, cudaFreeHost> mark_;
  Watchdog watchdog_;
  Owned<void*, cudaFree> greetings_;  // A byte to send, and one from each rank.
  ncclComm_t parent_ = nullptr;
  std::map<std::vector<int>, ncclComm_t> comms_;  // The same order on every rank.
};

}  // namespace partita::cuda
