#include "runtime/backend.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace partita {
namespace {

class PlainFeed final : public Feed {
 public:
  PlainFeed(Backend& backend, std::span<const int64_t> part_bytes)
      : backend_(backend),
        bytes_(part_bytes.begin(), part_bytes.end()),
        parts_(part_bytes.size()) {}

  void Put(size_t part, Array values) override {
    PARTITA_CHECK(values.bytes() == bytes_[part]);
    parts_[part] = std::move(values);
  }
  void Send() override {}
  void Take(size_t part, void* device) override {
    backend_.Upload(parts_[part].data(), device, parts_[part].bytes());
  }

 private:
  Backend& backend_;
  std::vector<int64_t> bytes_;
  std::vector<Array> parts_;
};

class HostStopwatch final : public Stopwatch {
 public:
  explicit HostStopwatch(Backend& backend) : backend_(backend) {}

  void Mark() override {
    backend_.Synchronize();
    marks_.push_back(SteadySeconds());
  }
  std::vector<double> Read() override { return std::exchange(marks_, {}); }

 private:
  Backend& backend_;
  std::vector<double> marks_;
};

struct FinishedCopy final : Request {
  void Wait() override {}
};

class HostChoice final : public Kernel {
 public:
  HostChoice(Backend& backend, std::vector<Kernel*> kernels, int64_t first, int64_t grain)
      : backend_(backend), kernels_(std::move(kernels)), first_(first), grain_(grain) {}

  int64_t WorkspaceBytes() const override {
    return std::ranges::max(kernels_, {}, &Kernel::WorkspaceBytes)->WorkspaceBytes();
  }

  void Run(std::span<const void* const> inputs, std::span<void* const> outputs,
           void* workspace) override {
    int64_t n = 0;
    backend_.Download(inputs.back(), &n, sizeof(n));
    if (n <= first_) return;
    const int64_t chosen = std::min<int64_t>((n - first_ - 1) / grain_, std::ssize(kernels_) - 1);
    kernels_[chosen]->Run(inputs.first(inputs.size() - 1), outputs, workspace);
  }

 private:
  Backend& backend_;
  std::vector<Kernel*> kernels_;
  int64_t first_;
  int64_t grain_;
};

}  // namespace

double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::unique_ptr<Kernel> Backend::PrepareChoice(std::vector<Kernel*> kernels, int64_t first,
                                               int64_t grain) {
  return std::make_unique<HostChoice>(*this, std::move(kernels), first, grain);
}

DeviceMemory Backend::AllocateOnHost(int64_t bytes) { return Allocate(bytes); }

std::unique_ptr<Request> Backend::StartUpload(const void* host, void* device, int64_t bytes) {
  Upload(host, device, bytes);
  return std::make_unique<FinishedCopy>();
}

std::unique_ptr<Request> Backend::StartDownload(const void* device, void* host, int64_t bytes) {
  Download(device, host, bytes);
  return std::make_unique<FinishedCopy>();
}

std::shared_ptr<Connections> Backend::Connect(World& world, std::span<const GroupUse> uses) {
  auto connections = std::make_shared<Connections>();
  for (const GroupUse& use : uses) connections->groups[use.ranks];
  // The map's order is the same on every rank.
  for (auto& [ranks, group] : connections->groups) group = world.Group(ranks);
  return connections;
}

std::unique_ptr<Feed> Backend::MakeFeed(std::span<const int64_t> part_bytes) {
  return std::make_unique<PlainFeed>(*this, part_bytes);
}

std::unique_ptr<Stopwatch> Backend::MakeStopwatch() {
  return std::make_unique<HostStopwatch>(*this);
}

}  // namespace partita
