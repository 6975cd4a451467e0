#include "api/session/host_memory.h"

#include <sstream>
#include <string>

#include "io/byte_size.h"
#include "planner/result.h"
#include "runtime/machine.h"

namespace partita {
namespace {

// The rest is for the processes themselves: their data, and weights on their way to or from files.
constexpr double kPlannedShare = 0.9;

}  // namespace

int64_t HostShare(const Ranks& ranks) {
  return ranks.Least(kPlannedShare * AvailableMemoryBytes() / ranks.world().local_size());
}

void RequireHostMemory(const Ranks& ranks, const Program& program, bool on_cpu) {
  if (ranks.Largest(program.host_bytes) == 0) return;
  const std::string node = HostName();
  const int64_t own = program.host_bytes + (on_cpu ? program.arena_bytes : 0);
  int64_t needed = 0;
  for (const std::string& of_rank : ranks.world().Exchange(fmt::format("{} {}", own, node))) {
    int64_t bytes = 0;
    std::string name;
    std::istringstream(of_rank) >> bytes >> name;
    if (name == node) needed += bytes;
  }
  ranks.Together([&] {
    const int64_t available = AvailableMemoryBytes();
    if (needed <= available) return;
    throw NoPlanFits(
        fmt::format("the plan needs {} of host memory on {}, which has {} free; free some, use "
                    "more nodes, or name less in `offload`",
                    FormatByteSize(needed), node, FormatByteSize(available)));
  });
}

}  // namespace partita
