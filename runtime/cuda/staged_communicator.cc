#include "runtime/cuda/staged_communicator.h"

#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

namespace partita::cuda {
namespace {

int64_t BytesOf(std::span<const int64_t> counts, DType dtype) {
  return std::reduce(counts.begin(), counts.end()) * SizeOf(dtype);
}

// Holds the host's copies of what leaves and what arrives.
class StagedRequest final : public Request {
 public:
  // `start` is given those two, and returns the host's request.
  template <typename Start>
  StagedRequest(const Device& device, const void* source, int64_t source_bytes, void* target,
                int64_t target_bytes, const Start& start)
      : device_(device), target_(target), leaving_(source_bytes), arriving_(target_bytes) {
    device.Copy(source, leaving_.data(), source_bytes);
    request_ = start(leaving_, arriving_);
  }

  void Wait() override {
    if (!request_) return;
    request_->Wait();
    request_.reset();
    device_.Copy(arriving_.data(), target_, std::ssize(arriving_));
    leaving_ = std::vector<std::byte>();
    arriving_ = std::vector<std::byte>();
  }

 private:
  const Device& device_;
  void* target_;
  std::vector<std::byte> leaving_;
  std::vector<std::byte> arriving_;
  std::unique_ptr<Request> request_;  // Last, so that it ends before its buffers.
};

class StagedCommunicator final : public Communicator {
 public:
  StagedCommunicator(const Device& device, std::unique_ptr<Communicator> group)
      : device_(device), group_(std::move(group)) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }

  std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                     Reduction reduction) override {
    return Stage(data, count * SizeOf(dtype), data, 0, [&](auto& leaving, auto& arriving) {
      arriving.swap(leaving);
      return group_->AllReduce(arriving.data(), count, dtype, reduction);
    });
  }

  std::unique_ptr<Request> AllGather(const void* mine, void* all, std::span<const int64_t> counts,
                                     DType dtype) override {
    return Stage(mine, counts[rank()] * SizeOf(dtype), all, BytesOf(counts, dtype),
                 [&](auto& leaving, auto& arriving) {
                   return group_->AllGather(leaving.data(), arriving.data(), counts, dtype);
                 });
  }

  std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                         std::span<const int64_t> counts, DType dtype,
                                         Reduction reduction) override {
    return Stage(all, BytesOf(counts, dtype), mine, counts[rank()] * SizeOf(dtype),
                 [&](auto& leaving, auto& arriving) {
                   return group_->ReduceScatter(leaving.data(), arriving.data(), counts, dtype,
                                                reduction);
                 });
  }

  std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                    void* received, std::span<const int64_t> received_counts,
                                    DType dtype) override {
    return Stage(sent, BytesOf(sent_counts, dtype), received, BytesOf(received_counts, dtype),
                 [&](auto& leaving, auto& arriving) {
                   return group_->AllToAll(leaving.data(), sent_counts, arriving.data(),
                                           received_counts, dtype);
                 });
  }

  std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) override {
    return Stage(data, bytes, nullptr, 0,
                 [&](auto& leaving, auto&) { return group_->Send(leaving.data(), bytes, peer); });
  }

  std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) override {
    return Stage(nullptr, 0, data, bytes, [&](auto&, auto& arriving) {
      return group_->Receive(arriving.data(), bytes, peer);
    });
  }

 private:
  template <typename Start>
  std::unique_ptr<Request> Stage(const void* source, int64_t source_bytes, void* target,
                                 int64_t target_bytes, const Start& start) const {
    return std::make_unique<StagedRequest>(device_, source, source_bytes, target, target_bytes,
                                           start);
  }

  const Device& device_;
  std::unique_ptr<Communicator> group_;
};

}  // namespace

std::unique_ptr<Communicator> MakeStagedCommunicator(const Device& device,
                                                     std::unique_ptr<Communicator> group) {
  return std::make_unique<StagedCommunicator>(device, std::move(group));
}

}  // namespace partita::cuda
