#pragma once

#include <nccl.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/comm/communicator.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/watchdog.h"

namespace partita::cuda {

// Throws std::runtime_error unless `status` is success.
void Check(ncclResult_t status, const char* doing);

// Such as "ranks 0 to 7" or "ranks 0, 8, ..., 56".
std::string NameOfRanks(const std::vector<int>& ranks);

// One of NCCL's communicators, with a stream of its own on which its launches run in order. It
// does not end the communicator, as that takes an order among all of a rank's.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Device& device, Watchdog& watchdog, ncclComm_t comm,
                   std::vector<int> ranks, int rank);

  int rank() const override { return rank_; }
  int size() const override { return ranks_.size(); }

  void BeginLaunch() override;
  void EndLaunch() override;

  std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                     Reduction reduction) override;
  std::unique_ptr<Request> AllGather(const void* mine, void* all, std::span<const int64_t> counts,
                                     DType dtype) override;
  std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                         std::span<const int64_t> counts, DType dtype,
                                         Reduction reduction) override;
  std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                    void* received, std::span<const int64_t> received_counts,
                                    DType dtype) override;
  std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) override;
  std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) override;

 private:
  struct Launch;
  class LaunchRequest;

  // Adds NCCL's calls to the open launch, or makes one of them.
  std::unique_ptr<Request> Start(const std::string& what, const std::function<void()>& calls);
  std::string Describe(const char* collective, int64_t count, DType dtype) const;

  const Device& device_;
  Watchdog& watchdog_;
  ncclComm_t comm_;
  const std::vector<int> ranks_;
  const std::string name_;
  const int rank_;
  Stream stream_;
  std::shared_ptr<Launch> open_;
  std::vector<std::string> parts_;  // Of the open launch.
};

}  // namespace partita::cuda
