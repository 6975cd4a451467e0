#include "runtime/comm/host_communicator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <ranges>
#include <string_view>
#include <type_traits>
#include <utility>

#include "graph/error.h"
#include "runtime/comm/host_reduction.h"

namespace partita {
namespace {

// A piece is reduced while it is still in the cache, and a group's scratch holds one piece for
// each member.
constexpr int64_t kPieceBytes = 512 << 10;
constexpr int64_t kScratchBytes = 8 << 20;
// A network idles between pieces, until both ends have looked.
constexpr int64_t kNetworkPieceBytes = 4 << 20;
// Over TCP, Open MPI sends up to 64 KiB at once, its header included. A longer message first waits
// for the receiver's reply, which queues behind that rank's own data, so only one direction flows.
constexpr int64_t kNetworkChunkBytes = 63 << 10;
// Up to this much from all members together, latency outweighs volume.
constexpr int64_t kSmallAllReduceBytes = 32 << 10;
constexpr int64_t kWidestElement = 8;

using Source = std::span<const std::byte>;
using Target = std::span<std::byte>;

template <typename Byte>
std::span<Byte> PieceOf(std::span<Byte> whole, size_t begin, size_t most) {
  begin = std::min(begin, whole.size());
  return whole.subspan(begin, std::min(most, whole.size() - begin));
}

template <typename Void>
auto BytesAt(Void* data, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  PARTITA_CHECK(bytes >= 0);
  return std::span(static_cast<Byte*>(data), bytes);
}

template <typename Void>
auto PartsOf(Void* data, std::span<const int64_t> counts, DType dtype) {
  std::vector<decltype(BytesAt(data, 0))> parts;
  for (const int64_t count : counts) {
    parts.push_back(BytesAt(data, count * SizeOf(dtype)));
    data = parts.back().data() + parts.back().size();
  }
  return parts;
}

struct Group {
  std::shared_ptr<Progress> progress;
  std::vector<GroupMember> members;
  int me = 0;
  int64_t chunk_bytes = 0;
  int64_t piece_bytes = 0;
  // Shared by the group's collectives, which run one at a time.
  std::vector<std::byte> scratch;

  int CollectiveTag(int member) const { return 2 * members[member].channel; }
  int MessageTag(int member) const { return 2 * members[member].channel + 1; }

  // Starts Transport::Send or Receive for every chunk of `rest`, which keeps them in order.
  template <typename Start, typename Byte>
  void Post(Start start, std::span<Byte> rest, int member, int tag, Transfers& transfers) const {
    while (!rest.empty()) {
      const std::span<Byte> chunk = PieceOf(rest, 0, chunk_bytes);
      transfers.push_back(
          (progress->transport().*start)(chunk.data(), chunk.size(), members[member].rank, tag));
      rest = rest.subspan(chunk.size());
    }
  }
};

// Each member sends something to every member, itself included.
struct Phase {
  struct Reduced {
    Target result;
    DType dtype;
    Reduction reduction;
  };

  std::vector<Source> sent;
  // What arrives is either kept, apart for each member, or reduced.
  std::vector<Target> kept;
  std::optional<Reduced> reduced;
};

// A collective's rounds. In each, one piece of every part travels.
class Rounds {
 public:
  Rounds(std::shared_ptr<Group> group, std::vector<Phase> phases)
      : group_(std::move(group)), phases_(std::move(phases)) {}

  bool operator()(Transfers& transfers) {
    if (in_flight_) {
      FinishPiece();
      begin_ += group_->piece_bytes;
    }
    while (phase_ < phases_.size() && begin_ >= LongestPart()) {
      ++phase_;
      begin_ = 0;
    }
    in_flight_ = phase_ < phases_.size();
    if (in_flight_) StartPiece(transfers);
    return in_flight_;
  }

 private:
  size_t LongestPart() const {
    size_t longest = 0;
    for (const Source part : phases_[phase_].sent) longest = std::max(longest, part.size());
    for (const Target part : phases_[phase_].kept) longest = std::max(longest, part.size());
    return longest;
  }

  Source Leaving(int member) const {
    return PieceOf(phases_[phase_].sent[member], begin_, group_->piece_bytes);
  }

  Target Arriving(int member) const {
    const Phase& phase = phases_[phase_];
    if (!phase.reduced) return PieceOf(phase.kept[member], begin_, group_->piece_bytes);
    const size_t bytes = Leaving(group_->me).size();
    return Target(group_->scratch).subspan(member * bytes, bytes);
  }

  void StartPiece(Transfers& transfers) {
    Group& group = *group_;
    const int size = std::ssize(group.members);
    if (phases_[phase_].reduced) {
      group.scratch.resize(std::max(group.scratch.size(), size * Leaving(group.me).size()));
    }
    // Each member starts with a different peer.
    for (int distance = 1; distance < size; ++distance) {
      const int from = (group.me + size - distance) % size;
      group.Post(&Transport::Receive, Arriving(from), from, group.CollectiveTag(from), transfers);
      const int to = (group.me + distance) % size;
      group.Post(&Transport::Send, Leaving(to), to, group.CollectiveTag(to), transfers);
    }
  }

  void FinishPiece() {
    const Source own = Leaving(group_->me);
    if (own.empty()) return;
    const auto& reduced = phases_[phase_].reduced;
    if (!reduced) {
      std::byte* target = Arriving(group_->me).data();
      if (target != own.data()) std::memcpy(target, own.data(), own.size());
      return;
    }
    std::vector<const std::byte*> parts(group_->members.size());
    for (int member = 0; member < std::ssize(parts); ++member) {
      parts[member] = member == group_->me ? own.data() : Arriving(member).data();
    }
    ReduceParts(parts, reduced->result.data() + begin_, own.size() / SizeOf(reduced->dtype),
                reduced->dtype, reduced->reduction);
  }

  std::shared_ptr<Group> group_;
  std::vector<Phase> phases_;
  size_t phase_ = 0;
  size_t begin_ = 0;
  bool in_flight_ = false;
};

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(Group group) : group_(std::make_shared<Group>(std::move(group))) {}

  int rank() const override { return group_->me; }
  int size() const override { return std::ssize(group_->members); }

  std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                     Reduction reduction) override {
    const Target whole = BytesAt(data, count * SizeOf(dtype));
    if (std::ssize(whole) * size() <= kSmallAllReduceBytes) {
      return Start("an all-reduce",
                   {{.sent = ToEveryone(whole), .reduced = {{whole, dtype, reduction}}}});
    }
    std::vector<int64_t> counts(size(), count / size());
    for (int member = 0; member < count % size(); ++member) ++counts[member];
    const std::vector<Target> parts = PartsOf(data, counts, dtype);
    const Target mine = parts[rank()];
    return Start("an all-reduce",
                 {{.sent = {parts.begin(), parts.end()}, .reduced = {{mine, dtype, reduction}}},
                  {.sent = ToEveryone(mine), .kept = parts}});
  }

  std::unique_ptr<Request> AllGather(const void* mine, void* all, std::span<const int64_t> counts,
                                     DType dtype) override {
    PARTITA_CHECK(std::ssize(counts) == size());
    return Start("an all-gather",
                 {{.sent = ToEveryone(BytesAt(mine, counts[rank()] * SizeOf(dtype))),
                   .kept = PartsOf(all, counts, dtype)}});
  }

  std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                         std::span<const int64_t> counts, DType dtype,
                                         Reduction reduction) override {
    PARTITA_CHECK(std::ssize(counts) == size());
    const Target result = BytesAt(mine, counts[rank()] * SizeOf(dtype));
    return Start("a reduce-scatter",
                 {{.sent = PartsOf(all, counts, dtype), .reduced = {{result, dtype, reduction}}}});
  }

  std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                    void* received, std::span<const int64_t> received_counts,
                                    DType dtype) override {
    PARTITA_CHECK(std::ssize(sent_counts) == size() && std::ssize(received_counts) == size());
    PARTITA_CHECK(sent_counts[rank()] == received_counts[rank()]);
    return Start("an all-to-all", {{.sent = PartsOf(sent, sent_counts, dtype),
                                    .kept = PartsOf(received, received_counts, dtype)}});
  }

  std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) override {
    return StartMessage("a send to", &Transport::Send, BytesAt(data, bytes), peer);
  }

  std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) override {
    return StartMessage("a message from", &Transport::Receive, BytesAt(data, bytes), peer);
  }

 private:
  std::vector<Source> ToEveryone(Source part) const { return std::vector<Source>(size(), part); }

  std::unique_ptr<Request> Start(std::string_view name, std::vector<Phase> phases) {
    const auto describe = [name, group = group_] {
      const auto ranks = group->members | std::views::transform(&GroupMember::rank);
      return fmt::format("{} among ranks {}", name, fmt::join(ranks, ", "));
    };
    return group_->progress->Start({Rounds(group_, std::move(phases)), describe, group_.get()});
  }

  // All chunks start in one round, which keeps the messages to a peer in order.
  template <typename Post, typename Byte>
  std::unique_ptr<Request> StartMessage(std::string_view name, Post post, std::span<Byte> rest,
                                        int peer) {
    PARTITA_CHECK(peer >= 0 && peer < size());
    const int world_rank = group_->members[peer].rank;
    const auto round = [=, group = group_](Transfers& transfers) mutable {
      group->Post(post, std::exchange(rest, {}), peer, group->MessageTag(peer), transfers);
      return !transfers.empty();
    };
    return group_->progress->Start(
        {round, [=] { return fmt::format("{} rank {}", name, world_rank); }});
  }

  std::shared_ptr<Group> group_;
};

}  // namespace

std::unique_ptr<Communicator> MakeHostCommunicator(std::shared_ptr<Progress> progress,
                                                   std::vector<GroupMember> members,
                                                   int64_t chunk_bytes, bool networked) {
  PARTITA_CHECK(chunk_bytes >= kWidestElement && std::in_range<int>(chunk_bytes));
  const auto me =
      std::ranges::find(members, progress->transport().place().rank, &GroupMember::rank);
  PARTITA_CHECK(me != members.end());
  const int64_t piece = std::min({chunk_bytes, networked ? kNetworkPieceBytes : kPieceBytes,
                                  kScratchBytes / std::ssize(members)});
  return std::make_unique<HostCommunicator>(
      Group{.progress = std::move(progress),
            .members = members,
            .me = static_cast<int>(me - members.begin()),
            .chunk_bytes = networked ? std::min(chunk_bytes, kNetworkChunkBytes) : chunk_bytes,
            .piece_bytes = piece / kWidestElement * kWidestElement});
}

}  // namespace partita
