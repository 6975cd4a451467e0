#include "runtime/backend.h"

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

}  // namespace

double SteadySeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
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
