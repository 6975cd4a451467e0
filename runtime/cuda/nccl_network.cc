#include "runtime/cuda/nccl_network.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <exception>
#include <new>
#include <numeric>
#include <sstream>
#include <string>

#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/nccl_communicator.h"

namespace partita::cuda {
namespace {

// Short, as every rank is sent every other's, and the same on all members.
uint64_t KeyOf(const std::vector<int>& ranks) {
  return std::hash<std::string>()(fmt::to_string(ranks));
}

// A split gives a rank one group, so groups go in rounds. Each rank lists the keys of its own.
std::vector<std::vector<uint64_t>> RoundsOf(const std::vector<std::string>& lists) {
  std::map<uint64_t, std::vector<int>> members;
  for (int rank = 0; rank < std::ssize(lists); ++rank) {
    std::istringstream keys(lists[rank]);
    for (uint64_t key = 0; keys >> key;) members[key].push_back(rank);
  }
  std::vector<std::vector<uint64_t>> rounds;
  while (!members.empty()) {
    std::vector<bool> busy(lists.size());
    std::vector<uint64_t>& round = rounds.emplace_back();
    for (const auto& [key, ranks] : members) {
      if (std::ranges::any_of(ranks, [&](int rank) { return busy[rank]; })) continue;
      for (const int rank : ranks) busy[rank] = true;
      round.push_back(key);
    }
    for (const uint64_t key : round) members.erase(key);
  }
  return rounds;
}

int64_t* NewMark(const Device& device) {
  device.Use();
  void* mark = nullptr;
  Check(cudaMallocHost(&mark, sizeof(int64_t)), "connecting");
  return new (mark) int64_t(0);
}

int PlaceOf(int rank, const std::vector<int>& ranks) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

}  // namespace

NcclNetwork::NcclNetwork(Device& device, const World& world)
    : device_(device),
      rank_(world.rank()),
      mark_(NewMark(device)),
      watchdog_(rank_, world.timeout(), mark_.get()) {
  device.Watch(&watchdog_, [this] {
    for (const auto& [ranks, comm] : comms_) {
      ncclResult_t status = ncclSuccess;
      Check(ncclCommGetAsyncError(comm, &status), "checking its traffic");
      if (status != ncclSuccess && status != ncclInProgress)
        Check(status, ("exchanging data among " + NameOfRanks(ranks)).c_str());
    }
  });
}

// After an error the peers may never come, so the traffic is cut off instead of finished. That too
// can hang, and then the watchdog ends the process.
NcclNetwork::~NcclNetwork() {
  if (std::uncaught_exceptions() > 0)
    watchdog_.Fail("a rank failed, and NCCL could not be stopped afterwards");
  if (watchdog_.failure().empty()) {
    for (const auto& [ranks, comm] : comms_)
      watchdog_.During("disconnecting " + NameOfRanks(ranks), [&] { ncclCommDestroy(comm); });
  } else {
    // One by one, freeing the first one's memory would wait for the kernels of the next.
    ncclGroupStart();
    for (const auto& [ranks, comm] : comms_) ncclCommAbort(comm);
    ncclGroupEnd();
  }
  device_.Watch(nullptr, {});
  groups.clear();
}

void NcclNetwork::Extend(World& world, std::span<const GroupUse> uses) {
  device_.Use();
  if (parent_ == nullptr) MakeParent(world);
  Split(world, uses);
  std::map<std::vector<int>, const GroupUse*> in_order;
  for (const GroupUse& use : uses) in_order[use.ranks] = &use;
  for (const auto& [ranks, use] : in_order) Link(*use);
}

void NcclNetwork::MakeParent(World& world) {
  void* greetings = nullptr;
  Check(cudaMalloc(&greetings, 1 + world.size()), "connecting");
  greetings_.reset(greetings);
  ncclUniqueId id = {};
  if (rank_ == 0) Check(ncclGetUniqueId(&id), "starting");
  world.Exchange({id.internal, rank_ == 0 ? sizeof(id.internal) : 0})[0].copy(id.internal,
                                                                              sizeof(id.internal));
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  watchdog_.During("connecting " + NameOfRanks(ranks), [&] {
    Check(ncclCommInitRank(&parent_, world.size(), id, rank_), "connecting");
  });
  Adopt(ranks, parent_);
}

// Children share no buffers with their parent, as NCCL would then run their launches in turn.
void NcclNetwork::Split(World& world, std::span<const GroupUse> uses) {
  std::map<uint64_t, std::vector<int>> wanted;
  std::string list;
  for (const GroupUse& use : uses) {
    if (!comms_.contains(use.ranks) && wanted.emplace(KeyOf(use.ranks), use.ranks).second)
      list += fmt::format("{} ", KeyOf(use.ranks));
  }
  for (const std::vector<uint64_t>& round : RoundsOf(world.Exchange(list))) {
    const auto own =
        std::ranges::find_if(round, [&](uint64_t key) { return wanted.contains(key); });
    const std::vector<int> ranks = own == round.end() ? std::vector<int>() : wanted[*own];
    const int color = ranks.empty() ? NCCL_SPLIT_NOCOLOR : own - round.begin();
    ncclComm_t comm = nullptr;
    watchdog_.During("connecting " + (ranks.empty() ? "other ranks" : NameOfRanks(ranks)), [&] {
      Check(ncclCommSplit(parent_, color, PlaceOf(rank_, ranks), &comm, nullptr), "connecting");
    });
    if (!ranks.empty()) Adopt(ranks, comm);
  }
}

void NcclNetwork::Adopt(const std::vector<int>& ranks, ncclComm_t comm) {
  comms_[ranks] = comm;
  groups[ranks] =
      std::make_unique<NcclCommunicator>(device_, watchdog_, comm, ranks, PlaceOf(rank_, ranks));
}

// NCCL links two ranks at their first message each way, and only then takes memory for it.
void NcclNetwork::Link(const GroupUse& use) {
  if (std::ranges::count(use.sends_to, true) + std::ranges::count(use.receives_from, true) == 0)
    return;
  Communicator& group = *groups.at(use.ranks);
  auto* bytes = static_cast<std::byte*>(greetings_.get());
  std::unique_ptr<Request> request;
  watchdog_.During("linking " + NameOfRanks(use.ranks), [&] {
    group.BeginLaunch();
    for (int member = 0; member < group.size(); ++member) {
      if (use.sends_to[member]) request = group.Send(bytes, 1, member);
      if (use.receives_from[member]) request = group.Receive(bytes + 1 + member, 1, member);
    }
    group.EndLaunch();
    request->Wait();
    device_.Drain(device_.Use());
  });
}

}  // namespace partita::cuda
