#include "runtime/cuda/placement.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <map>
#include <numeric>
#include <set>

namespace partita {
namespace {

// NCCL refuses two ranks with one bus on one host, even on different parts of a divided card. It
// tells hosts apart by this variable, or else by their names and boots.
std::string HostForNccl() {
  if (const char* given = std::getenv("NCCL_HOSTID")) return given;
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return name.data() + boot;
}

}  // namespace

GpuPlace PlaceOnGpus(World& world, const std::vector<GpuFacts>& visible) {
  std::string own;
  for (const GpuFacts& gpu : visible) own += gpu.uuid + " ";
  std::vector<std::vector<std::string>> choices;
  for (const std::string& uuids : world.Exchange(own))
    choices.push_back(absl::StrSplit(uuids, ' ', absl::SkipEmpty()));

  // Those with the fewest to choose from go first, and each takes its least used one.
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return choices[rank].size(); });
  std::map<std::string, int> users;
  GpuPlace place{.crosses_nodes = world.local_size() < world.size()};
  for (const int rank : ranks) {
    const auto chosen = std::ranges::min_element(
        choices[rank], {}, [&](const std::string& uuid) { return users[uuid]; });
    ++users[*chosen];
    if (rank == world.rank()) place.ordinal = chosen - choices[rank].begin();
  }
  const GpuFacts& gpu = visible[place.ordinal];
  place.sharers = users[gpu.uuid];

  const std::vector<std::string> buses = world.Exchange(HostForNccl() + " " + gpu.bus);
  place.through_host = std::set(buses.begin(), buses.end()).size() < buses.size();
  return place;
}

}  // namespace partita
