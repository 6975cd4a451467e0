#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/comm/world.h"

namespace partita {

// What the system lets one rank use. Cores are physical ones, each named by its first hardware
// thread: a second thread on a core does not speed up matrix products.
struct CoreAllowance {
  std::vector<int> cores;       // Those that the rank's affinity mask touches, sorted.
  int node_cores = 1;           // How many its cgroup may use, whatever the mask.
  std::optional<double> quota;  // Its cgroup's limit on CPU time, in cores.
};

// The allowance of a process whose affinity mask holds `cpus`. /proc and /sys are under `root`.
CoreAllowance ReadCoreAllowance(const std::vector<int>& cpus,
                                const std::filesystem::path& root = "/");

struct ThreadBudget {
  int threads = 1;       // The default for this rank.
  int node_threads = 1;  // The sum of the defaults of the node's ranks.
  int node_cores = 1;    // How many cores the node's ranks could keep busy, were none bound.
  int bound_cores = 1;   // How many their affinity masks cover.
};

// Each core is shared evenly among the ranks that may run on it, and a quota among all of `node`.
// Shares round down, as a step is as slow as its slowest rank; every rank gets one thread at least.
ThreadBudget ShareCores(const CoreAllowance& mine, const std::vector<CoreAllowance>& node);

// This rank's budget. All ranks must call it together.
ThreadBudget DefaultThreads(World& world);

// If the default threads leave cores idle: a sentence that says so, with the remedy.
std::optional<std::string> IdleCoresWarning(const ThreadBudget& budget);

}  // namespace partita
