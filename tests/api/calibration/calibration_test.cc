#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <nlohmann/json.hpp>

#include "api/calibration/calibrate.h"
#include "api/calibration/probes.h"
#include "api/session/trace.h"
#include "runtime/comm/local_world.h"

namespace partita {
namespace {

using testing::HasSubstr;

TEST(Calibrate, MeasuresEveryProbeAndEveryKindOfTraffic) {
  RunLocalWorld(3, [](World& world) {
    const Calibration result =
        Calibrate(Ranks(world), {.device = {DeviceOptions::Kind::kCpu, 1}, .seconds = 0});
    if (world.rank() > 0) return;
    EXPECT_EQ(result.steps.size(), Probes(DType::kFloat32).size());
    EXPECT_EQ(result.inside_node.size(), 5);
    EXPECT_TRUE(result.between_nodes.empty());
    EXPECT_THAT(Summarize(result), HasSubstr("between nodes  not measured"));
    const Cluster stored = ParseCluster(FileText(result), "the file");
    EXPECT_EQ(stored.devices, 3);
    EXPECT_EQ(stored.devices_per_node, 3);
    for (const char* op :
         {"MatMul", "Conv", "ConvGradWeight3x3", "FusedUpdate", "AttentionGrad", "LayerNorm", "Add",
          "AdamWUpdate", "AddInto", "Copy", "Transpose", "Fill"}) {
      EXPECT_TRUE(stored.device.operators.contains(op)) << op;
    }
  });
}

TEST(Calibrate, ProbesGrowSteadily) {
  for (const Probe& probe : Probes(DType::kFloat32)) {
    const auto work = [&](int64_t size, int64_t data = 1) {
      const RunOptions run = probe.job({size, data});
      Cluster cluster{.device = {.memory_bytes = 1e15,
                                 .matrix_flops_32 = 10,
                                 .vector_flops = 1,
                                 .memory_bandwidth = 1},
                      .inside_node = {.bandwidth = 1}};
      return PlanJob(LoadJob(run.job), run.planning, cluster).prediction.step_seconds;
    };
    for (const int64_t size : {1, 4, 16}) {
      EXPECT_THAT(work(2 * size) / work(size), testing::AllOf(testing::Gt(1.9), testing::Lt(12)))
          << probe.name << " from " << size;
    }
    // Only the update of the weights stays as it is, and only attention grows faster.
    EXPECT_THAT(work(4, 64) / work(4, 16), testing::AllOf(testing::Gt(2), testing::Lt(8)))
        << probe.name;
  }
}

TEST(Calibrate, OnlyAClearlyUnlikeRankGetsADeviceOfItsOwn) {
  const Device mean{.matrix_flops_32 = 120};
  Cluster alike, unlike;
  SetDevices(mean, {0.95, 1.1, 0.95}, 1.2, alike);
  EXPECT_EQ(alike.device.matrix_flops_32, 100);
  EXPECT_TRUE(alike.other_devices.empty());
  SetDevices(mean, {0.75, 1.5, 0.75}, 1.5, unlike);
  EXPECT_EQ(unlike.DeviceOf(0).matrix_flops_32, 160);
  EXPECT_EQ(unlike.DeviceOf(1).matrix_flops_32, 80);
  EXPECT_EQ(unlike.DeviceOf(2).matrix_flops_32, 160);
}

TEST(Calibrate, IsSuggestedWhereAPredictionIsFarOff) {
  EXPECT_THAT(CalibrationAdvice(2, 1), HasSubstr("2.00 times as long as predicted"));
  EXPECT_THAT(CalibrationAdvice(1, 2), HasSubstr("partita calibrate"));
  EXPECT_EQ(CalibrationAdvice(1.2, 1), "");
  EXPECT_EQ(CalibrationAdvice(1e-4, 1e-5), "");
}

// Two all-reduces overlap each other and a fill, in each of two micro-batches. Each step takes 1 s.
TEST(Trace, ShowsTrafficFromItsStartToItsWaitOnTracksThatDoNotOverlap) {
  StepGraph graph;
  graph.operators.emplace_back().name = "a \"quoted\" name\xff";
  const Program program{.rank = 1,
                        .groups = {{0, 1}},
                        .requests = 2,
                        .segments = {{.phase = Phase::kBackward,
                                      .steps = {{TrafficStep{.sent = {4}, .request = 0}},
                                                {TrafficStep{.sent = {8}, .request = 1}},
                                                {.action = FillStep{.count = 3}, .op = 0},
                                                {WaitStep{0}},
                                                {WaitStep{1}}}}},
                        .schedule = {{0, 0}, {0, 1}}};
  std::vector<StepTiming> timings;
  for (int i = 0; i < 10; ++i)
    timings.push_back(
        {.step = &program.segments[0].steps[i % 5], .start = 100.0 + i, .end = 101.0 + i});

  using Slices = std::vector<std::string>;
  const auto tracks = [&](int64_t most_steps) {
    const std::string text =
        TraceEvents(program, graph, MeasuredTimeline(program, timings, most_steps));
    std::map<int64_t, std::string> names;
    std::map<std::string, Slices> slices;
    for (const nlohmann::json& event : nlohmann::json::parse("[" + text + "]")) {
      const int64_t track = event["tid"];
      const std::string name = event["name"];
      if (name == "thread_name") names[track] = event["args"]["name"];
      if (event["ph"] != "X") continue;
      slices[names.at(track)].push_back(fmt::format(
          "{} {}+{}", name, event["ts"].get<double>() / 1e6, event["dur"].get<double>() / 1e6));
    }
    return slices;
  };
  auto whole = tracks(10);
  EXPECT_EQ(whole.size(), 4);
  EXPECT_EQ(whole["schedule"], Slices({"backward 0+5", "backward 5+5"}));
  EXPECT_EQ(whole["traffic"], Slices({"all_reduce 0+4", "all_reduce 5+4"}));
  EXPECT_EQ(whole["traffic 2"], Slices({"all_reduce 1+4", "all_reduce 6+4"}));
  EXPECT_EQ(whole["compute"].size(), 10);
  auto cut = tracks(9);
  EXPECT_EQ(cut["schedule"], whole["schedule"]);
  EXPECT_EQ(cut["compute"],
            Slices({"all_reduce 0+1", "all_reduce 1+1", "fill 2+1", "wait 3+1", "wait 4+1"}));
}

}  // namespace
}  // namespace partita
