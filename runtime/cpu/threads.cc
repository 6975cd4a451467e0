#include "runtime/cpu/threads.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <system_error>

#include "runtime/machine.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxCpus = 8192;  // The most that Linux can be built for.

// Reads a list such as "0-3,8". Empty if the file is absent.
std::vector<int> ReadCpuList(const fs::path& path) {
  std::ifstream file(path);
  std::vector<int> cpus;
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int cpu = first; cpu <= std::min(last, kMaxCpus); ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<int> CoresOf(const std::vector<int>& cpus, const fs::path& root) {
  std::set<int> cores;
  for (const int cpu : cpus) {
    const std::vector<int> siblings = ReadCpuList(
        root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    cores.insert(siblings.empty() ? cpu : siblings.front());
  }
  return {cores.begin(), cores.end()};
}

std::optional<double> ReadQuota(const fs::path& folder) {
  // No limit is written "max" in version 2, and -1 in version 1.
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

std::vector<int> AllowedCpus() {
  // Under OMP_PROC_BIND, libgomp has already narrowed this thread's mask to the first place.
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t known = cpus.size();
    cpus.resize(known + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + known);
  }
  if (!cpus.empty()) return cpus;

  cpu_set_t mask[kMaxCpus / CPU_SETSIZE];
  if (sched_getaffinity(0, sizeof(mask), mask) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot read the affinity mask");
  }
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask)) cpus.push_back(cpu);
  }
  return cpus;
}

// A sum of fractions such as 1/3 may fall just short of the whole number that it is.
int WholeCores(double cores) { return std::max(1, static_cast<int>(std::floor(cores + 1e-6))); }

int ThreadsOf(const CoreAllowance& rank, const std::multiset<int>& claims, double ranks) {
  double share = 0;
  for (const int core : rank.cores) share += 1.0 / claims.count(core);
  return WholeCores(rank.quota ? std::min(share, *rank.quota / ranks) : share);
}

}  // namespace

CoreAllowance ReadCoreAllowance(const std::vector<int>& cpus, const fs::path& root) {
  CoreAllowance allowance{.cores = CoresOf(cpus, root)};
  std::vector<int> usable = ReadCpuList(root / "sys/devices/system/cpu/online");
  for (const fs::path& folder : CgroupFolders(root)) {
    if (const std::optional<double> quota = ReadQuota(folder)) {
      allowance.quota = std::min(*quota, allowance.quota.value_or(*quota));
    }
    for (const char* name : {"cpuset.cpus.effective", "cpuset.effective_cpus"}) {
      const std::vector<int> listed = ReadCpuList(folder / name);
      if (!listed.empty() && listed.size() < usable.size()) usable = listed;
    }
  }
  allowance.node_cores = std::max(CoresOf(usable, root).size(), allowance.cores.size());
  return allowance;
}

ThreadBudget ShareCores(const CoreAllowance& mine, const std::vector<CoreAllowance>& node) {
  std::multiset<int> claims;
  for (const CoreAllowance& rank : node) claims.insert(rank.cores.begin(), rank.cores.end());
  ThreadBudget budget{.threads = ThreadsOf(mine, claims, node.size()), .node_threads = 0};
  for (const CoreAllowance& rank : node)
    budget.node_threads += ThreadsOf(rank, claims, node.size());
  budget.bound_cores = std::set(claims.begin(), claims.end()).size();
  budget.node_cores = std::max(mine.node_cores, budget.bound_cores);
  if (mine.quota) budget.node_cores = std::min(budget.node_cores, WholeCores(*mine.quota));
  return budget;
}

ThreadBudget DefaultThreads(World& world) {
  const CoreAllowance mine = ReadCoreAllowance(AllowedCpus());
  const std::string host = HostName() + '\n';
  std::vector<CoreAllowance> node;
  for (const std::string& text :
       world.Exchange(fmt::format("{}{}", host, fmt::join(mine.cores, " ")))) {
    if (!text.starts_with(host)) continue;
    // A node's ranks descend from one launcher, so they share its cgroup.
    std::istringstream cores(text.substr(host.size()));
    node.emplace_back(mine).cores.assign(std::istream_iterator<int>(cores), {});
  }
  return ShareCores(mine, node);
}

std::optional<std::string> IdleCoresWarning(const ThreadBudget& budget) {
  if (budget.node_threads >= budget.node_cores) return std::nullopt;
  return fmt::format("this node's ranks use only {} of its {} cores; {}", budget.node_threads,
                     budget.node_cores,
                     budget.bound_cores < budget.node_cores
                         ? "start them unbound, as with mpirun --bind-to none"
                         : "start a number of ranks that divides the number of cores");
}

}  // namespace partita
