#include "tests/runtime/cuda/device_traffic.h"

#include <numeric>
#include <utility>

#include "tests/runtime/comm/traffic_checks.h"

namespace partita {
namespace {

int64_t BytesOf(std::span<const int64_t> counts, DType dtype) {
  return std::reduce(counts.begin(), counts.end()) * SizeOf(dtype);
}

// Holds the device's copies of what leaves and what arrives.
struct Mirrored final : Request {
  Mirrored(Backend& backend, const void* sent, int64_t sent_bytes, void* result,
           int64_t result_bytes)
      : backend(backend),
        result(result),
        result_bytes(result_bytes),
        source(backend.Allocate(sent_bytes)),
        target(backend.Allocate(result_bytes)) {
    backend.Upload(sent, source.get(), sent_bytes);
  }

  void Wait() override {
    request->Wait();
    backend.Synchronize();
    backend.Download(target.get(), result, result_bytes);
  }

  Backend& backend;
  void* result;
  int64_t result_bytes;
  DeviceMemory source;
  DeviceMemory target;
  std::unique_ptr<Request> request;
};

// Lets a device's communicator take host memory.
class ForHost final : public Communicator {
 public:
  ForHost(Backend& backend, Communicator& group) : backend_(backend), group_(group) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  void BeginLaunch() override { group_.BeginLaunch(); }
  void EndLaunch() override { group_.EndLaunch(); }

  std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                     Reduction reduction) override {
    auto own = Mirror(data, count * SizeOf(dtype), data, count * SizeOf(dtype));
    own->source.swap(own->target);
    own->request = group_.AllReduce(own->target.get(), count, dtype, reduction);
    return own;
  }
  std::unique_ptr<Request> AllGather(const void* mine, void* all, std::span<const int64_t> counts,
                                     DType dtype) override {
    auto own = Mirror(mine, counts[rank()] * SizeOf(dtype), all, BytesOf(counts, dtype));
    own->request = group_.AllGather(own->source.get(), own->target.get(), counts, dtype);
    return own;
  }
  std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                         std::span<const int64_t> counts, DType dtype,
                                         Reduction reduction) override {
    auto own = Mirror(all, BytesOf(counts, dtype), mine, counts[rank()] * SizeOf(dtype));
    own->request =
        group_.ReduceScatter(own->source.get(), own->target.get(), counts, dtype, reduction);
    return own;
  }
  std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                    void* received, std::span<const int64_t> received_counts,
                                    DType dtype) override {
    auto own = Mirror(sent, BytesOf(sent_counts, dtype), received, BytesOf(received_counts, dtype));
    own->request =
        group_.AllToAll(own->source.get(), sent_counts, own->target.get(), received_counts, dtype);
    return own;
  }
  std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) override {
    auto own = Mirror(data, bytes, nullptr, 0);
    own->request = group_.Send(own->source.get(), bytes, peer);
    return own;
  }
  std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) override {
    auto own = Mirror(nullptr, 0, data, bytes);
    own->request = group_.Receive(own->target.get(), bytes, peer);
    return own;
  }

 private:
  std::unique_ptr<Mirrored> Mirror(const void* sent, int64_t sent_bytes, void* result,
                                   int64_t result_bytes) {
    return std::make_unique<Mirrored>(backend_, sent, sent_bytes, result, result_bytes);
  }

  Backend& backend_;
  Communicator& group_;
};

}  // namespace

void CheckDeviceTraffic(Backend& backend, World& world) {
  std::vector<GroupUse> uses;
  for (const std::vector<int>& ranks : GroupsToCheck(world)) {
    const std::vector<bool> all(ranks.size(), true);
    uses.push_back({ranks, all, all});
  }
  const std::shared_ptr<Connections> connections = backend.Connect(world, uses);
  for (const int64_t count : {0, 1, 37, 20'000}) {
    for (const GroupUse& use : uses) {
      ForHost group(backend, *connections->groups.at(use.ranks));
      CheckTraffic(group, count);
    }
  }
}

}  // namespace partita
