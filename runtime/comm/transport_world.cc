#include "runtime/comm/transport_world.h"

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>
#include <utility>

#include "graph/error.h"
#include "runtime/comm/host_communicator.h"
#include "runtime/comm/progress.h"

namespace partita {
namespace {

class TransportWorld final : public World {
 public:
  TransportWorld(std::unique_ptr<Transport> transport, const TrafficLimits& limits)
      : place_(transport->place()),
        chunk_bytes_(limits.chunk_bytes),
        networked_(limits.networked.value_or(place_.local_size < place_.size)),
        progress_(std::make_shared<Progress>(std::move(transport), limits.timeout, networked_)),
        groups_shared_with_(place_.size) {
    std::vector<int> ranks(place_.size);
    std::iota(ranks.begin(), ranks.end(), 0);
    everyone_ = Group(ranks);
  }

  int rank() const override { return place_.rank; }
  int size() const override { return place_.size; }
  int local_rank() const override { return place_.local_rank; }
  int local_size() const override { return place_.local_size; }

  // Two ranks make the groups that they share in one order, so counting those gives both the same
  // channel without any traffic.
  std::unique_ptr<Communicator> Group(const std::vector<int>& ranks) override {
    PARTITA_CHECK(std::set(ranks.begin(), ranks.end()).size() == ranks.size());
    std::vector<GroupMember> members;
    for (const int rank : ranks) {
      PARTITA_CHECK(rank >= 0 && rank < place_.size);
      members.push_back({rank, groups_shared_with_[rank]++});
    }
    return MakeHostCommunicator(progress_, std::move(members), chunk_bytes_, networked_);
  }

  std::vector<std::string> Exchange(const std::string& mine) override {
    const int64_t length = std::ssize(mine);
    std::vector<int64_t> lengths(size());
    everyone_->AllGather(&length, lengths.data(), std::vector<int64_t>(size(), 1), DType::kInt64)
        ->Wait();
    std::string all(std::reduce(lengths.begin(), lengths.end()), '\0');
    everyone_->AllGather(mine.data(), all.data(), lengths, DType::kUInt8)->Wait();
    std::vector<std::string> texts;
    int64_t begin = 0;
    for (const int64_t each : lengths) {
      texts.push_back(all.substr(begin, each));
      begin += each;
    }
    return texts;
  }

  void Poll() override { progress_->Poll(); }

  std::chrono::duration<double> timeout() const override { return progress_->timeout(); }
  void set_timeout(std::chrono::duration<double> timeout) override {
    progress_->set_timeout(timeout);
  }

  [[noreturn]] void Abort(int status) override {
    std::fflush(nullptr);
    progress_->EndOthers(status);
    std::_Exit(status);
  }

 private:
  Transport::Place place_;
  int64_t chunk_bytes_;
  bool networked_;
  std::shared_ptr<Progress> progress_;
  std::vector<int> groups_shared_with_;
  std::unique_ptr<Communicator> everyone_;
};

}  // namespace

std::unique_ptr<World> MakeWorld(std::unique_ptr<Transport> transport,
                                 const TrafficLimits& limits) {
  return std::make_unique<TransportWorld>(std::move(transport), limits);
}

}  // namespace partita
