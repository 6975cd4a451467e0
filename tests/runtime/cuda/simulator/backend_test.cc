// The whole back end, over simulated libraries.
#include <gmock/gmock.h>

#include <cstdlib>
#include <stdexcept>

#include "graph/error.h"
#include "runtime/comm/local_world.h"
#include "runtime/cuda/entry.h"
#include "tests/runtime/comm/traffic_checks.h"
#include "tests/runtime/cuda/simulator/node.h"
#include "tests/runtime/cuda/step_checks.h"
#include "tests/runtime/kernel_conformance.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::unique_ptr<Backend> MakeBackend(int local_rank = 0, int local_size = 1) {
  return std::unique_ptr<Backend>(PartitaMakeCudaBackend(local_rank, local_size));
}

INSTANTIATE_TEST_SUITE_P(Simulated, KernelConformance,
                         testing::Values(BackendFactory([] { return MakeBackend(); })));

Trial Product(const std::string& equation, const Shape& a, const Shape& b,
              DType dtype = DType::kFloat32) {
  return MakeTrial("MatMul", {{"equation", equation}},
                   {RandomArray({dtype, a}, 1, -3, 3), RandomArray({dtype, b}, 2, -3, 3)});
}

TEST(SimulatedKernels, ProductsOfAnySizeOfBatchAndOfIntegers) {
  const auto backend = MakeBackend();
  ExpectMatchesReference(*backend, Product("bmk,bk->bm", {70001, 2, 3}, {70001, 3}));
  ExpectMatchesReference(*backend, Product("bkm,bnk->bmn", {2, 3, 4}, {2, 5, 3}, DType::kInt64));
  ExpectMatchesReference(*backend, Product("mbk,bkn->nbm", {4, 2, 3}, {2, 3, 5}, DType::kInt64));
}

TEST(SimulatedKernels, CommonProductsCopyNothing) {
  const auto backend = MakeBackend();
  const auto workspace = [&](const std::string& equation, const Shape& a, const Shape& b) {
    return backend->Prepare(Product(equation, a, b).call)->WorkspaceBytes();
  };
  const int64_t plain = workspace("mk,kn->mn", {2, 3}, {3, 4});
  EXPECT_EQ(workspace("bmk,nk->bmn", {5, 2, 3}, {4, 3}), plain);
  EXPECT_EQ(workspace("bmk,bmn->nk", {5, 2, 3}, {5, 2, 4}), plain);
  EXPECT_EQ(workspace("bhkm,bhkn->bhmn", {5, 6, 3, 2}, {5, 6, 3, 4}), plain);
  EXPECT_GT(workspace("bmhk,bnhk->bhmn", {5, 2, 6, 3}, {5, 4, 6, 3}), plain);
}

TEST(SimulatedKernels, AttentionWiderThanASlab) {
  const auto backend = MakeBackend();
  const Attributes attributes = {{"scale", 0.1}, {"causal", 1}, {"dropout", 0.0}, {"stream", 0}};
  for (const auto& [width, value_width] : {std::pair{131, 20}, std::pair{20, 259}}) {
    auto next = [seed = 0](int64_t heads, int64_t columns) mutable {
      return RandomArray({DType::kFloat32, {1, 35, heads, columns}}, ++seed);
    };
    const Trial forward =
        MakeTrial("Attention", attributes, {next(2, width), next(1, width), next(1, value_width)});
    ExpectMatchesReference(*backend, forward);
    std::vector<Array> inputs = forward.inputs;
    const std::vector<Array> results = EvaluateReference(forward.call, inputs);
    inputs.insert(inputs.end(), {results[0], results[1], next(2, value_width)});
    ExpectMatchesReference(*backend, MakeTrial("AttentionGrad", attributes, inputs));
  }
}

TEST(SimulatedKernels, Float64IsRefusedWhereItWouldBeRounded) {
  const Trial trial = Product("mk,kn->mn", {2, 3}, {3, 4}, DType::kFloat64);
  EXPECT_THAT([&] { MakeBackend()->Prepare(trial.call); },
              ThrowsMessage<InputError>(HasSubstr("no float64 kernel for MatMul")));
}

TEST(SimulatedMemory, RunningOutNamesTheRemedy) {
  EXPECT_THAT([] { MakeBackend()->Allocate(2 * simulator::kGpuBytes); },
              ThrowsMessage<std::runtime_error>(
                  AllOf(HasSubstr("allocating 2147483648 bytes"), HasSubstr("lower --batch"))));
}

void CheckDeviceTraffic(World& world) {
  const auto backend = MakeBackend(world.local_rank(), world.local_size());
  for (const int64_t count : {0, 1, 37}) {
    CheckTraffic(world, count,
                 [&](const auto& ranks) { return backend->Connect(world.Group(ranks)); });
  }
}

TEST(SimulatedTraffic, GoesThroughNccl) {
  for (const int size : {2, 3, simulator::kGpus}) {
    RunLocalWorld(size, [](World& world) {
      simulator::UseWorld(world);
      CheckDeviceTraffic(world);
    });
  }
}

// The simulated NCCL has no world here, so it would refuse to connect.
TEST(SimulatedTraffic, GoesThroughTheHostWhereRanksShareGpus) {
  RunLocalWorld(simulator::kGpus + 1, CheckDeviceTraffic);
  EXPECT_EQ(MakeBackend(4, 5)->Description(), "GPU 0, simulated, with traffic through host memory");
}

// With an empty `notice`, all steps but the first and the timed one must be launched as a graph.
void ExpectSteps(int size, StepExtra extra, const std::string& notice) {
  RunLocalWorld(size, [&](World& world) {
    simulator::UseWorld(world);
    const int before = simulator::GraphLaunches();
    const std::string said =
        CheckSteps(*MakeBackend(world.local_rank(), world.local_size()), world, extra);
    EXPECT_THAT(said, HasSubstr(notice));
    EXPECT_EQ(said.empty(), notice.empty()) << said;
    EXPECT_EQ(simulator::GraphLaunches() - before, notice.empty() ? kCheckedSteps - 2 : 0);
  });
}

TEST(SimulatedSteps, AreReplayedAsAGraphWithTheirCollectives) {
  for (const int size : {1, 2, 3}) ExpectSteps(size, StepExtra::kNothing, "");
}

TEST(SimulatedSteps, NoRankHasAGraphIfOneCannot) {
  ExpectSteps(3, StepExtra::kStore, "the host reads tensors");
  ExpectSteps(3, StepExtra::kMessage, "sends messages");
  ExpectSteps(simulator::kGpus + 1, StepExtra::kNothing, "through host memory");
  setenv("PARTITA_CUDA_GRAPHS", "0", 1);
  ExpectSteps(1, StepExtra::kNothing, "PARTITA_CUDA_GRAPHS is 0");
  unsetenv("PARTITA_CUDA_GRAPHS");
}

TEST(SimulatedSteps, AFailedCaptureNamesTheRemedy) {
  const auto backend = MakeBackend();
  EXPECT_THAT([&] { backend->Record([&] { backend->Synchronize(); }); },
              ThrowsMessage<std::runtime_error>(HasSubstr("set PARTITA_CUDA_GRAPHS=0")));
  EXPECT_NO_THROW(backend->Synchronize());
}

TEST(SimulatedTraffic, AFailedPeerIsReported) {
  const auto body = [](World& world) {
    simulator::UseWorld(world);
    const auto backend = MakeBackend(world.local_rank(), world.local_size());
    const auto group = backend->Connect(world.Group({0, 1, 2}));
    world.Exchange("connected");
    simulator::BreakLinks();
    backend->Synchronize();
  };
  EXPECT_THAT([&] { RunLocalWorld(3, body); },
              ThrowsMessage<std::runtime_error>(
                  HasSubstr("NCCL failed while exchanging data: remote error")));
}

}  // namespace
}  // namespace partita
