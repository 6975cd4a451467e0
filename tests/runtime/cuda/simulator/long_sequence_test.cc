// Attention over a split sequence, with the GPU's own kernels and the simulated NCCL.
#include <atomic>

#include "cost_model/attention_blocks.h"
#include "runtime/cuda/entry.h"
#include "tests/io/scratch.h"
#include "tests/training/attention_layer.h"

namespace partita {
namespace {

enum class AttentionPath : uint8_t { kDnn, kTiles, kBlocks };

void ExpectFollowsTheCpu(const std::vector<AttentionLayer>& layers, DType precision,
                         AttentionPath path) {
  const Scratch scratch;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Mesh mesh = i % 2 == 0 ? Mesh({3}) : Mesh({2, 2});
    SCOPED_TRACE(fmt::format("{} on {}", layers[i].Describe(), ToString(mesh)));
    Scenario scenario = ScenarioOf(layers[i], precision);
    scenario.steps = 2;  // The second is a graph.
    const Outcome on_cpu = TrainAlone(scenario);
    std::atomic<int> gpus = 0;
    scenario.run.device.make_backend = [&] {
      return std::unique_ptr<Backend>(PartitaMakeCudaBackend({.ordinal = gpus++}));
    };
    scenario.run.planning.cluster = scratch.Write("cluster", ClusterOfManyRounds());
    scenario.run.job.fuse = false;  // Each formula would be compiled.
    const Outcome outcome = TrainOn(scenario, SplittingTheSequence(mesh));
    EXPECT_TRUE(Agree(outcome, on_cpu, IsHalf(precision) ? 2e-2 : 2e-5));
    for (const Call* call : AttentionCallsOf(outcome.ranks[1].program)) {
      EXPECT_EQ(RunsInTiles(AttentionDescription(*call)), path == AttentionPath::kTiles);
      EXPECT_EQ(NeedsBlocks(AttentionDescription(*call)), path == AttentionPath::kBlocks);
    }
  }
}

TEST(SimulatedLongSequences, RunOnCudnn) {
  ExpectFollowsTheCpu({{.length = 24, .key_heads = 1, .has_sinks = true},
                       {.rows = 2, .length = 21, .key_heads = 4},
                       {.length = 23, .window = 10, .has_sinks = true},
                       {.length = 24, .window = 17},
                       {.length = 20, .bias = AttentionLayer::Bias::kByKey, .trains_bias = true}},
                      DType::kBFloat16, AttentionPath::kDnn);
}

TEST(SimulatedLongSequences, RunInTiles) {
  ExpectFollowsTheCpu({{.length = 24, .key_heads = 1, .has_documents = true, .has_sinks = true},
                       {.length = 21, .dropout = 0.25},
                       {.length = 23, .window = 10, .has_documents = true, .cap = 0.7}},
                      DType::kBFloat16, AttentionPath::kTiles);
}

TEST(SimulatedLongSequences, RunInBlocks) {
  ExpectFollowsTheCpu(
      {{.rows = 2, .length = 24, .key_heads = 1, .has_documents = true},
       {.length = 21, .has_sinks = true, .dropout = 0.25},
       {.length = 23, .window = 10, .has_documents = true, .cap = 0.7},
       {.length = 3, .bias = AttentionLayer::Bias::kByHeadAndKey, .trains_bias = true}},
      DType::kFloat32, AttentionPath::kBlocks);
}

}  // namespace
}  // namespace partita
