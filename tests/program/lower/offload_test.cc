// What offloading saves on the device, and what it costs in time.
#include <gmock/gmock.h>

#include "cost_model/host_link.h"
#include "ops_info/ops/functions.h"
#include "planner/planner.h"
#include "program/lower/lowering.h"
#include "program/plan/plan_file.h"
#include "tests/program/random_programs.h"

namespace partita {
namespace {

constexpr int kLayers = 16;

// Each layer is a block that keeps one tensor of `rows` x `width`.
StepGraph Layers(int64_t rows, int64_t width) {
  GraphBuilder b;
  Value x = b.Input("x", DType::kFloat32, {rows, width});
  for (int layer = 0; layer < kLayers; ++layer) {
    const GraphBuilder::Scope scope(b, fmt::format("layer{}", layer));
    x = Unary("Tanh", MatMul(x, b.Parameter(fmt::format("w{}", layer), {width, width})));
  }
  b.Output(x);
  return MakeStepGraph(b.graph(), {.loss = {LossKind::kMse},
                                   .precision = DType::kBFloat16,
                                   .optimizer = {OptimizerKind::kAdamW}});
}

Prediction Predict(const StepGraph& step, Plan plan, Offload offload,
                   const Cluster& cluster = *FindPreset("h100")) {
  OffloadAll(step, offload, plan);
  return Simulate(Lower(step, plan, cluster, {}, RankRange(plan.ranks)), cluster);
}

TEST(HostState, LeavesOnlyBoundedPiecesOnTheDeviceAndKeepsBothLinksBusy) {
  constexpr int64_t kWidth = 20'000, kStateBytes = 12 * kLayers * kWidth * kWidth;
  const StepGraph step = Layers(8, kWidth);
  const Plan plan = Place(step, {});
  const RankPrediction kept = Predict(step, plan, {}).ranks[0];
  const RankPrediction moved = Predict(step, plan, {.optimizer = true}).ranks[0];
  EXPECT_EQ(moved.host_bytes, kStateBytes);
  EXPECT_EQ(moved.host_state_bytes, kStateBytes);
  EXPECT_LE(moved.peak_bytes, kept.peak_bytes - kStateBytes + kStagingBytes);
  const double copying = HostCopySeconds(FindPreset("h100")->device, kStateBytes, true);
  EXPECT_NEAR(moved.host_seconds / copying, 0.95, 0.05);
  EXPECT_EQ(moved.host_seconds, moved.traffic_seconds);
}

TEST(HostState, OfAnySizeTakesABoundedCountOfSteps) {
  const StepGraph step = Layers(8, 1 << 18);
  Plan plan = Place(step, {});
  OffloadAll(step, {.optimizer = true}, plan);
  const Program program = Lower(step, plan, *FindPreset("h100"), {}, {0})[0];
  EXPECT_GT(program.host_bytes, 1e13);
  EXPECT_LT(program.segments.back().steps.size(), 50'000);
}

TEST(HostActivations, HideUnderLongBlocksAndLeaveAFewOnTheDevice) {
  constexpr int64_t kRows = 1 << 19, kWidth = 1 << 15, kBytes = 2 * kRows * kWidth;
  const StepGraph step = Layers(kRows, kWidth);
  const Plan plan = Place(step, {});
  const Prediction kept = Predict(step, plan, {});
  const Prediction moved = Predict(step, plan, {.activations = true});
  EXPECT_GE(moved.HostBytes(), (kLayers - 3) * kBytes);
  EXPECT_LE(moved.PeakBytes(), kept.PeakBytes() - (kLayers - 5) * kBytes);
  EXPECT_LT(moved.step_seconds, 1.01 * kept.step_seconds);
}

// A copy takes about three blocks of the forward pass.
TEST(HostActivations, OfTheFirstBlocksTakeTheirTimeInIdleMemory) {
  constexpr int64_t kRows = 1 << 19, kWidth = 5120, kBytes = 2 * kRows * kWidth;
  const StepGraph step = Layers(kRows, kWidth);
  Plan plan = Place(step, {});
  const Prediction kept = Predict(step, plan, {});
  for (OperatorId op = 0; op < std::ssize(plan.operators); ++op)
    plan.operators[op].offload = step.operators[op].block < 2;
  const Prediction moved = Predict(step, plan, {});
  EXPECT_LE(moved.PeakBytes(), kept.PeakBytes() - 2 * kBytes);
  EXPECT_LT(moved.step_seconds, 1.02 * kept.step_seconds);
}

TEST(HostActivations, OfMicrobatchesInFlightTakeSlotsOnTheHostAlone) {
  constexpr int64_t kRows = 4096, kWidth = 256;
  const auto first_stage = [](int microbatches, Offload offload) {
    const StepGraph step = Layers(microbatches * kRows, kWidth);
    const Plan plan =
        Place(step, {{Mesh(), Mesh()}, {}, {"layer8/*"}, microbatches, ScheduleKind::kGPipe});
    return Predict(step, plan, offload).ranks[0];
  };
  const auto growth = [&](Offload offload) {
    constexpr int kKind = static_cast<int>(MemoryKind::kActivations);
    return first_stage(8, offload).memory[kKind] - first_stage(4, offload).memory[kKind];
  };
  EXPECT_EQ(first_stage(8, {.activations = true}).host_bytes,
            2 * first_stage(4, {.activations = true}).host_bytes);
  // Only the messages between the stages still have slots on the device.
  EXPECT_LE(4 * growth({.activations = true}), growth({}));
}

TEST(Offloading, NeverDeadlocksAndShowsEachCopyOnItsLink) {
  for (int seed = 1; seed < 30; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const auto [step, cluster, programs] =
        seed % 2 == 0 ? LowerRandomExchanges(2 + seed % 5, seed, {true, true})
                      : LowerRandomPlan(1 + seed % 6, seed, {true, true});
    EXPECT_NO_THROW(ProveLaunchOrder(programs, cluster));
    const std::vector<Timeline> timelines = SimulateTimelines(programs, cluster, 1'000'000);
    for (size_t rank = 0; rank < programs.size(); ++rank) {
      EXPECT_EQ(timelines[rank].host.empty(), programs[rank].host_bytes == 0);
      std::map<bool, double> free_from;
      for (const Timeline::Slice& slice : timelines[rank].host) {
        double& free = free_from[std::get<HostCopyStep>(slice.step->action).to_host];
        EXPECT_GE(slice.start, std::exchange(free, slice.end));
      }
    }
  }
}

TEST(Offloading, IsStoredWithThePlan) {
  const StepGraph step = Layers(8, 8);
  Plan plan = Place(step, {});
  plan.operators[1].offload = true;
  plan.layouts[0].parameters.begin()->second.state_on_host = true;
  const PlanSubject subject{"layers", "1", 1, 8, "mse", "bf16"};
  const Plan read = ParsePlan(PrintPlan(plan, step, subject), "plan", step, subject);
  for (size_t op = 0; op < plan.operators.size(); ++op)
    EXPECT_EQ(read.operators[op].offload, op == 1);
  for (const auto& [t, layouts] : plan.layouts[0].parameters)
    EXPECT_EQ(read.layouts[0].parameters.at(t).state_on_host, layouts.state_on_host);
}

TEST(Offloading, DoesNotFitAHostThatIsTooSmall) {
  const StepGraph step = Layers(8, 1024);
  Plan plan = Place(step, {});
  OffloadAll(step, {.optimizer = true}, plan);
  Cluster cluster = *FindPreset("h100");
  cluster.devices = 1;
  const auto fits = [&](double host_memory_bytes) {
    cluster.device.host_memory_bytes = host_memory_bytes;
    return PredictPlan({step, cluster, step.batch}, plan).fits;
  };
  constexpr double kStateBytes = 12.0 * kLayers * 1024 * 1024;
  EXPECT_TRUE(fits(kStateBytes));
  EXPECT_FALSE(fits(kStateBytes - 1));
  EXPECT_TRUE(fits(0)) << "an unknown host is no limit";
}

}  // namespace
}  // namespace partita
