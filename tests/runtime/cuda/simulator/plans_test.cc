// Whole jobs whose traffic goes through the simulated NCCL. Their kernels are the CPU's, which are
// much quicker than simulated ones and work on the same memory.
#include <gmock/gmock.h>

#include <atomic>

#include "runtime/cpu/backend.h"
#include "runtime/cpu/host_backend.h"
#include "runtime/cuda/entry.h"
#include "tests/runtime/cuda/simulator/node.h"
#include "tests/support/arrays.h"
#include "tests/training/exchange_checks.h"
#include "tests/training/random_model.h"
#include "tests/training/scenario.h"
#include "tests/training/slice_checks.h"

namespace partita {
namespace {

class CpuWithNccl final : public HostBackend {
 public:
  std::string Description() const override { return "a CPU with NCCL"; }
  std::unique_ptr<Kernel> Prepare(const Call& call) override { return cpu_->Prepare(call); }
  std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) override {
    return cpu_->PrepareCopy(copy, dtype);
  }
  std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) override {
    return cpu_->PrepareFill(value, dtype, count);
  }
  DeviceMemory AllocateOnHost(int64_t bytes) override { return gpu_->AllocateOnHost(bytes); }
  std::unique_ptr<Request> StartUpload(const void* host, void* device, int64_t bytes) override {
    return gpu_->StartUpload(host, device, bytes);
  }
  std::unique_ptr<Request> StartDownload(const void* device, void* host, int64_t bytes) override {
    return gpu_->StartDownload(device, host, bytes);
  }
  std::shared_ptr<Connections> Connect(World& world, std::span<const GroupUse> uses) override {
    // A hang ends the process, and names the launch.
    world.set_timeout(std::chrono::seconds(30));
    gpu_.reset(PartitaMakeCudaBackend({.ordinal = world.rank()}));
    std::shared_ptr<Connections> connections = gpu_->Connect(world, uses);
    EXPECT_EQ(simulator::Communicators(), uses.size());
    EXPECT_EQ(simulator::RootCommunicators(), 1);
    return connections;
  }

 private:
  std::unique_ptr<Backend> cpu_ = MakeCpuBackend(1);
  std::unique_ptr<Backend> gpu_;
};

void UseNccl(Scenario& scenario) {
  scenario.run.device.make_backend = [] { return std::make_unique<CpuWithNccl>(); };
  scenario.run.planning.cluster = "h100";
}

TEST(SimulatedPlans, RandomOnesNeverHangAndLearnWhatOneDeviceDoes) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario([seed](GraphBuilder& builder) { BuildRandomModel(builder, 3000 + seed); });
    scenario.run.job.precision = DType::kFloat32;
    scenario.hyperparameters.learning_rate.peak = 0.3;
    scenario.steps = 2;
    const Outcome alone = TrainAlone(scenario);
    const int ranks = seed % 4 == 0 ? 2 + seed / 4 % 2 : simulator::kGpus;
    UseNccl(scenario);
    scenario.run.planning.search = RandomSearchOptions(ranks, seed);
    EXPECT_TRUE(Agree(TrainOn(scenario, ranks), alone, 2e-5));
  }
}

// A copy that was not awaited in time would leave NaNs, or bring what overwrote its source.
TEST(SimulatedPlans, ThoseThatUseTheHostWaitForEveryCopy) {
  for (int seed = 0; seed < 15; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const bool is_routed = seed % 3 == 0;
    Scenario scenario([seed](GraphBuilder& builder) { BuildRandomModel(builder, 7000 + seed); });
    if (is_routed) scenario = RoutedScenario(7000 + seed, DType::kFloat32);
    scenario.run.job.precision = seed % 2 == 0 ? DType::kFloat32 : DType::kBFloat16;
    scenario.run.job.optimizer = seed % 5 == 0 ? OptimizerKind::kMuon : OptimizerKind::kAdamW;
    scenario.hyperparameters = {.learning_rate = {0.05}};
    scenario.steps = 2;
    UseNccl(scenario);
    const int ranks = 2 + seed / 3 % 3;
    const auto train = [&](Offload offload) {
      if (is_routed) return TrainUnderRandomExchanges(scenario, ranks, seed, offload);
      scenario.run.planning.search = RandomSearchOptions(ranks, seed);
      scenario.run.planning.search.offload = offload;
      return TrainOn(scenario, ranks);
    };
    EXPECT_TRUE(Agree(train({true, true}), train({}), 0));
  }
}

TEST(SimulatedPlans, MuonsMatricesReachTheirRanksAndComeBack) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario([seed](GraphBuilder& builder) { BuildRandomModel(builder, 4000 + seed); });
    scenario.run.job.precision = DType::kFloat32;
    scenario.run.job.optimizer = OptimizerKind::kMuon;
    scenario.hyperparameters = {.learning_rate = {0.05}, .epsilon = 1e-2};
    scenario.steps = 2;
    const Outcome alone = TrainAlone(scenario);
    UseNccl(scenario);
    scenario.run.planning.search = RandomSearchOptions(simulator::kGpus, seed);
    EXPECT_TRUE(Agree(TrainOn(scenario, simulator::kGpus), alone, 1e-4));
  }
}

// On the simulated kernels. The first step runs one length of block, and the graph the other.
TEST(SimulatedPlans, AGraphRunsTheHeadOnAsManyRowsAsHaveLabels) {
  constexpr int64_t kRows = 132, kClasses = 1027;
  Scenario scenario([](GraphBuilder& b) {
    b.Output(Dense(Dense(FloatInput(b, {kRows, 3}), "a", 8), "head", kClasses));
  });
  const Array labels = RandomArray({DType::kInt64, {3 * kRows}}, 2, 0, kClasses - 1);
  for (const int64_t row : {0, 5, 9, 70, 131, 264, 265, 300, 301, 395})
    labels.values<int64_t>()[row] = kIgnoredLabel;
  scenario.data = {{"x", RandomArray({DType::kFloat32, {3 * kRows, 3}}, 1)}, {"labels", labels}};
  scenario.run.job.precision = DType::kFloat32;
  scenario.steps = 3;
  const Outcome on_cpu = TrainAlone(scenario);
  scenario.run.job.precision = DType::kBFloat16;
  scenario.run.planning.cluster = "h100";
  scenario.run.device.make_backend = [] {
    return std::unique_ptr<Backend>(PartitaMakeCudaBackend({}));
  };
  EXPECT_TRUE(Agree(TrainOn(scenario, 1), on_cpu, 2e-2));
}

TEST(SimulatedPlans, TokensTravelInRoundsWithoutHanging) {
  int most_rounds = 0;
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario = RoutedScenario(5000 + seed, DType::kFloat32);
    const Outcome alone = TrainAlone(scenario);
    UseNccl(scenario);
    const Outcome outcome =
        TrainUnderRandomExchanges(scenario, seed % 4 == 0 ? 3 : simulator::kGpus, seed);
    EXPECT_TRUE(Agree(outcome, alone, 2e-5));
    most_rounds = std::max(most_rounds, outcome.step().routing->rounds);
  }
  EXPECT_GT(most_rounds, 2);
}

// This one has the GPU's own kernels too. From the second step on, they are replayed from graphs.
TEST(SimulatedPlans, TokensTravelBetweenGraphs) {
  for (int seed = 0; seed < 3; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Scenario scenario = RoutedScenario(6000 + seed, DType::kFloat32);
    const Outcome alone = TrainAlone(scenario);
    std::atomic<int> gpus = 0;
    scenario.run.device.make_backend = [&] {
      return std::unique_ptr<Backend>(PartitaMakeCudaBackend({.ordinal = gpus++}));
    };
    scenario.run.planning.cluster = "h100";
    scenario.run.job.fuse = false;  // Each formula would be compiled.
    const Outcome outcome = TrainUnderRandomExchanges(scenario, 2 + seed, seed);
    EXPECT_TRUE(Agree(outcome, alone, 2e-5));
  }
}

// On the GPU's own kernels and streams, with traffic under way beside them.
TEST(SimulatedPlans, SlicesOfTheSequenceFollowTheCpu) {
  Scenario scenario = DecoderScenario(11, DType::kFloat32);
  const Outcome on_cpu = TrainAlone(scenario);
  scenario.run.job.fuse = false;  // Each formula would be compiled.
  scenario.run.planning.search = {.microbatches = 1, .recompute = RecomputePolicy::kBlocks};
  for (const auto& [strategy, slices] :
       {std::pair("grid:tp=2,sp=1,tp-overlap=1", 1), {"fsdp", 3}}) {
    std::atomic<int> gpus = 0;
    scenario.run.device.make_backend = [&] {
      return std::unique_ptr<Backend>(PartitaMakeCudaBackend({.ordinal = gpus++}));
    };
    EXPECT_TRUE(Agree(TrainInSlices(scenario, 2, strategy, slices), on_cpu, 2e-5)) << strategy;
  }
}

// Each rank has one of the terms 256, 1, 1 and 1. In bfloat16, a ring would lose each 1.
TEST(SimulatedPlans, GradientsAreSummedWideUnderEveryZeroLevel) {
  Scenario scenario(
      [](GraphBuilder& b) {
        const Value x = FloatInput(b, {4, 1});
        // The second weight's gradient is summed over ranks before it reaches the parameter.
        b.Output(SumOfAll(MatMul(x, b.Parameter("direct", {1, 4})) +
                          MatMul(x, Unary("Neg", b.Parameter("derived", {1, 4})))));
      },
      LossKind::kModel, {{"direct", Filled({1, 4}, 0)}, {"derived", Filled({1, 4}, 0)}});
  scenario.run.job.precision = DType::kBFloat16;
  scenario.data = {{"x", Array::FromDoubles({4, 1}, {256, 1, 1, 1}, DType::kFloat32)}};
  UseNccl(scenario);
  for (const int zero : {0, 1, 2, 3}) {
    scenario.run.planning.search = {
        .strategy = ParseStrategy(fmt::format("grid:dp=4,zero={}", zero)), .microbatches = 1};
    const Outcome outcome = TrainOn(scenario, 4);
    EXPECT_TRUE(AllNear(outcome.Fall("direct"), 259, 0)) << "at level " << zero;
    // A plan may round that sum to bfloat16, but only once.
    EXPECT_THAT(outcome.Fall("derived").ToDoubles(), testing::Each(testing::AnyOf(-259, -260)))
        << "at level " << zero;
  }
}

}  // namespace
}  // namespace partita
