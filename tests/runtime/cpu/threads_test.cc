#include "runtime/cpu/threads.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <numeric>

#include "runtime/comm/local_world.h"
#include "runtime/machine.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

// Cores [first, first + count) of a node with 8.
CoreAllowance Cores(int first, int count, std::optional<double> quota = std::nullopt) {
  CoreAllowance allowance{std::vector<int>(count), 8, quota};
  std::iota(allowance.cores.begin(), allowance.cores.end(), first);
  return allowance;
}

ThreadBudget Alike(int ranks, const CoreAllowance& each) {
  return ShareCores(each, std::vector(ranks, each));
}

TEST(ThreadsTest, UnboundRanksShareTheCores) {
  for (const int ranks : {1, 2, 4, 8}) {
    EXPECT_EQ(Alike(ranks, Cores(0, 8)).threads, 8 / ranks);
    EXPECT_EQ(IdleCoresWarning(Alike(ranks, Cores(0, 8))), std::nullopt);
  }
  EXPECT_EQ(Alike(3, Cores(0, 6)).threads, 2);
  EXPECT_EQ(Alike(20, Cores(0, 8)).threads, 1);
}

TEST(ThreadsTest, RanksBoundToOneCoreEachGetOneThreadAndAWarning) {
  std::vector<CoreAllowance> node;
  for (int ranks = 1; ranks <= 4; ++ranks) {
    node.push_back(Cores(ranks - 1, 1));
    const ThreadBudget budget = ShareCores(node[0], node);
    EXPECT_EQ(budget.threads, 1);
    EXPECT_EQ(IdleCoresWarning(budget),
              fmt::format("this node's ranks use only {} of its 8 cores; start them unbound, as "
                          "with mpirun --bind-to none",
                          ranks));
  }
}

TEST(ThreadsTest, RanksBoundToSocketsShareOnlyTheirOwn) {
  const std::vector node = {Cores(0, 4), Cores(4, 4), Cores(0, 4)};
  EXPECT_EQ(ShareCores(node[0], node).threads, 2);
  EXPECT_EQ(ShareCores(node[1], node).threads, 4);
  EXPECT_EQ(IdleCoresWarning(ShareCores(node[0], node)), std::nullopt);
}

TEST(ThreadsTest, ARemainderIsReported) {
  EXPECT_THAT(IdleCoresWarning(Alike(3, Cores(0, 8))),
              Optional(HasSubstr("only 6 of its 8 cores; start a number of ranks that divides")));
}

TEST(ThreadsTest, AQuotaIsSharedAndLeavesNoCoreIdle) {
  const ThreadBudget budget = Alike(2, Cores(0, 8, 4.5));
  EXPECT_EQ(budget.threads, 2);
  EXPECT_EQ(IdleCoresWarning(budget), std::nullopt);
  EXPECT_EQ(Alike(1, Cores(0, 8, 0.25)).threads, 1);
}

// A made-up /proc and /sys, with 4 cores of two hardware threads.
class SystemFilesTest : public testing::Test {
 protected:
  SystemFilesTest() {
    std::filesystem::remove_all(root_);
    Write("sys/devices/system/cpu/online", "0-7");
    for (int cpu = 0; cpu < 8; ++cpu) {
      Write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu),
            fmt::format("{},{}", cpu % 4, cpu % 4 + 4));
    }
  }

  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }

  const std::filesystem::path root_ = std::filesystem::path(testing::TempDir()) / "system";
};

TEST_F(SystemFilesTest, HardwareThreadsOfOneCoreCountOnce) {
  const CoreAllowance allowance = ReadCoreAllowance({1, 5, 6}, root_);
  EXPECT_THAT(allowance.cores, ElementsAre(1, 2));
  EXPECT_EQ(allowance.node_cores, 4);
  EXPECT_EQ(allowance.quota, std::nullopt);
}

TEST_F(SystemFilesTest, TheTightestVersion2CgroupCounts) {
  Write("proc/self/cgroup", "0::/pod/job");
  Write("sys/fs/cgroup/cpu.max", "800000 100000");
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  Write("sys/fs/cgroup/pod/job/cpu.max", "max 100000");
  Write("sys/fs/cgroup/pod/job/cpuset.cpus.effective", "0-1,3-5");
  const CoreAllowance allowance = ReadCoreAllowance({0}, root_);
  EXPECT_EQ(allowance.quota, 2.5);
  EXPECT_EQ(allowance.node_cores, 3);
}

TEST_F(SystemFilesTest, AvailableMemoryIsWithinEachCgroupButForItsCaches) {
  Write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB");
  EXPECT_EQ(AvailableMemoryBytes(root_), 8000 * 1024);
  Write("proc/self/cgroup", "4:memory:/docker/a\n0::/pod/job");
  Write("sys/fs/cgroup/pod/job/memory.max", "max");
  Write("sys/fs/cgroup/pod/memory.max", "5000");
  Write("sys/fs/cgroup/pod/memory.current", "3000");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 2500\ninactive_file 200\nactive_file 300");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(AvailableMemoryBytes(root_), 2500);
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "900");
  Write("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 100");
  EXPECT_EQ(AvailableMemoryBytes(root_), 1200);
}

TEST_F(SystemFilesTest, AVersion1CgroupInAContainer) {
  Write("proc/self/cgroup", "3:cpuset:/docker/a\n2:cpu,cpuacct:/docker/a");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  Write("sys/fs/cgroup/cpuset/cpuset.effective_cpus", "2,3");
  EXPECT_EQ(ReadCoreAllowance({2}, root_).quota, std::nullopt);
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000");
  EXPECT_EQ(ReadCoreAllowance({2}, root_).quota, 1.5);
  EXPECT_EQ(ReadCoreAllowance({2}, root_).node_cores, 2);
}

TEST(ThreadsTest, WithoutSystemFilesTheMaskIsAllThereIs) {
  const CoreAllowance allowance = ReadCoreAllowance({0, 1, 2}, testing::TempDir() + "absent");
  EXPECT_THAT(allowance.cores, ElementsAre(0, 1, 2));
  EXPECT_EQ(allowance.node_cores, 3);
}

TEST(ThreadsTest, RanksOfAWorldShareThisMachine) {
  int alone = 0;
  RunLocalWorld(1, [&](World& world) { alone = DefaultThreads(world).threads; });
  RunLocalWorld(2, [&](World& world) {
    const ThreadBudget budget = DefaultThreads(world);
    EXPECT_EQ(budget.threads, std::max(alone / 2, 1));
    EXPECT_EQ(budget.node_threads, 2 * budget.threads);
  });
}

}  // namespace
}  // namespace partita
