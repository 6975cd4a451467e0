// The real NCCL among the ranks that mpirun starts. On one GPU, give each rank an NCCL_HOSTID of
// its own, and set NCCL_SOCKET_IFNAME=lo.
#include <gtest/gtest.h>

#include "runtime/comm/mpi_world.h"
#include "runtime/cuda/placement.h"
#include "tests/runtime/cuda/device_traffic.h"
#include "tests/runtime/cuda/step_checks.h"

namespace partita {
namespace {

TEST(Nccl, CarriesEachKindOfTrafficAndRecordedSteps) {
  const CudaProbe probe = ProbeCuda();
  if (probe.gpus.empty()) GTEST_SKIP() << probe.why_none;
  const std::unique_ptr<World> world = JoinMpiWorld({.timeout = std::chrono::seconds(40)});
  if (world->size() == 1) GTEST_SKIP() << "start it with mpirun -np 2";
  const GpuPlace place = PlaceOnGpus(*world, probe.gpus);
  ASSERT_FALSE(place.through_host) << "ranks share a GPU, and NCCL would refuse them";
  const std::unique_ptr<Backend> backend = MakeCudaBackend(place);
  CheckDeviceTraffic(*backend, *world);
  for (const StepExtra extra : {StepExtra::kNothing, StepExtra::kMessage})
    EXPECT_EQ(CheckSteps(*backend, *world, extra).empty(), !place.crosses_nodes);
}

}  // namespace
}  // namespace partita
