#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <random>

#include "cost_model/split_attention.h"
#include "ops_info/step/key_pairing.h"
#include "tests/io/scratch.h"
#include "tests/training/attention_layer.h"

namespace partita {
namespace {

using Keys = SplitAttention::Keys;

template <typename T>
T OneOf(std::mt19937& dice, const std::vector<T>& choices) {
  return choices[dice() % choices.size()];
}

AttentionLayer AnyLayer(std::mt19937& dice) {
  const auto one_in = [&](int count) { return dice() % count == 0; };
  AttentionLayer layer{.rows = OneOf<int64_t>(dice, {1, 1, 2, 3}),
                       .length = OneOf<int64_t>(dice, {2, 3, 5, 13, 22, 24, 24, 48, 48}),
                       .key_heads = OneOf<int64_t>(dice, {1, 1, 2, 3, 4}),
                       .group = OneOf<int64_t>(dice, {1, 2, 3}),
                       .width = 3,
                       .value_width = OneOf<int64_t>(dice, {2, 3}),
                       .causal = !one_in(8),
                       .has_sinks = one_in(3),
                       .cap = one_in(4) ? 0.7 : 0,
                       .dropout = one_in(5) ? 0.3 : 0,
                       .is_packed = one_in(3)};
  if (layer.causal && one_in(3)) layer.window = 1 + dice() % (layer.length * 2 / 3);
  layer.has_documents = layer.causal && one_in(2);
  if (one_in(4)) layer.bias = static_cast<AttentionLayer::Bias>(1 + dice() % 3);
  layer.trains_bias = one_in(2);
  return layer;
}

OperatorId AttentionOf(const StepGraph& step) {
  return std::ranges::find(step.operators, "Attention", &Operator::name) - step.operators.begin();
}

// The scores that a rank's forward calls compute.
double ScoresOf(const Program& program) {
  double scores = 0;
  for (const Call* call : AttentionCallsOf(program)) {
    const AttentionDescription sizes(*call);
    for (const int64_t query : call->input_shards[0].GlobalIndices(kTokensDim)) {
      const KeyRange seen = sizes.mask.KeysOf(query, sizes.keys);
      scores += sizes.batch * sizes.query_heads() * (seen.end - seen.begin);
    }
  }
  return scores;
}

TEST(LongSequences, EveryFormLearnsWhatOneDeviceDoesUnderAnySplit) {
  const Scratch scratch;
  const std::string cluster_file = scratch.Write("cluster", ClusterOfManyRounds());
  const Cluster cluster = ChooseCluster({.cluster = cluster_file});
  std::map<Keys, int> ways;
  int with_head_rounds = 0;
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 dice(seed);
    const AttentionLayer layer = AnyLayer(dice);
    const Mesh mesh(OneOf<std::vector<int>>(dice, {{2}, {3}, {4}, {2, 2}, {3, 2}, {2, 3}}));
    SCOPED_TRACE(fmt::format("seed {}: {} on {}", seed, layer.Describe(), ToString(mesh)));
    // The CPU's own kernels are for float32.
    const bool is_exact = seed % 2 == 0;
    Scenario scenario = ScenarioOf(layer, is_exact ? DType::kFloat64 : DType::kFloat32);
    const Outcome alone = TrainAlone(scenario);
    const bool has_rounds = seed % 5 != 0;
    if (has_rounds) scenario.run.planning.cluster = cluster_file;
    scenario.run.planning.overlap = seed % 7 != 0;

    const OperatorId id = AttentionOf(alone.job.step);
    const OperatorKind& kind = alone.job.step.KindOf(id);
    std::vector<Layout> strategies = AllLayouts(mesh, kind.factors().size(), false);
    std::erase_if(strategies,
                  [&](Layout one) { return one.AxesOf(PairedSequenceOf(kind, 0)).empty(); });
    const Layout strategy = OneOf(dice, strategies);
    const Placement placement{
        .meshes = {mesh},
        .microbatches = layer.rows > 1 ? OneOf<int>(dice, {1, 2}) : 1,
        .schedule = OneOf<ScheduleKind>(dice, {ScheduleKind::k1F1B, ScheduleKind::kZeroBubble}),
        .recompute =
            OneOf<Recompute>(dice, {Recompute::kNone, Recompute::kNeeded, Recompute::kWhole}),
        .edit = [&](const StepGraph&, Plan& plan) { plan.operators[id].strategy = strategy; }};
    EXPECT_TRUE(Agree(TrainOn(scenario, placement), alone, is_exact ? 1e-10 : 2e-5));

    if (!has_rounds || !scenario.run.planning.overlap) continue;
    const Resharder resharder(cluster, MeshLinks::Of(cluster, {RankRange(mesh.size()), mesh}), 1);
    const SplitAttention split = *SplitAttention::Of(kind, 0, strategy, resharder);
    ++ways[split.keys];
    with_head_rounds += split.head_rounds > 1;
  }
  for (const Keys keys : {Keys::kWholeRows, Keys::kSlices, Keys::kNearby})
    EXPECT_GE(ways[keys], 12);
  EXPECT_GE(with_head_rounds, 40);
}

TEST(LongSequences, AllRanksHaveTheSameCausalWork) {
  const Scratch scratch;
  constexpr int64_t kLength = 96;
  for (const int64_t key_heads : {1, 4}) {
    Scenario scenario = ScenarioOf({.length = kLength, .key_heads = key_heads}, DType::kFloat32);
    scenario.run.planning.cluster = scratch.Write("cluster", ClusterOfManyRounds());
    for (const Mesh& mesh : {Mesh({2}), Mesh({3}), Mesh({3, 2})}) {
      const double even = 2.0 * key_heads * kLength * (kLength + 1) / 2 / mesh.size();
      for (const Outcome::Rank& rank : TrainOn(scenario, SplittingTheSequence(mesh)).ranks)
        EXPECT_EQ(ScoresOf(rank.program), even) << key_heads << " on " << ToString(mesh);
    }
  }
}

TEST(LongSequences, NoRankNeedsMoreMemoryThanTheFirst) {
  const Scratch scratch;
  for (const AttentionLayer& layer : {AttentionLayer{.length = 1024, .key_heads = 1},
                                      {.rows = 2, .length = 512, .key_heads = 1},
                                      {.length = 512, .key_heads = 4},
                                      {.length = 1024, .window = 200}}) {
    Scenario scenario = ScenarioOf(layer, DType::kFloat32);
    scenario.keep_outputs = false;
    scenario.run.planning.cluster = scratch.Write("cluster", ClusterOfManyRounds());
    Placement placement = SplittingTheSequence(Mesh({4}));
    placement.cuts.push_back({"?/*", 0, 1});
    placement.cuts.push_back({"loss/*", 0, 1});
    const Outcome outcome = TrainOn(scenario, placement);
    for (const Outcome::Rank& rank : outcome.ranks) {
      EXPECT_LE(rank.program.arena_bytes, 1.02 * outcome.ranks[0].program.arena_bytes)
          << layer.Describe();
    }
  }
}

TEST(LongSequences, AWindowTakesOnlyNearbyKeys) {
  const Scenario scenario = ScenarioOf({.length = 64, .window = 5}, DType::kFloat32);
  for (const Outcome::Rank& rank : TrainOn(scenario, SplittingTheSequence(Mesh({4}))).ranks) {
    const std::vector<const Call*> calls = AttentionCallsOf(rank.program);
    ASSERT_EQ(calls.size(), 1);
    EXPECT_EQ(AttentionDescription(*calls[0]).keys, 16 + 4);
  }
}

TEST(LongSequences, GridsOfDecodersLearnWhatOneDeviceDoes) {
  const Scratch scratch;
  const std::string cluster = scratch.Write("cluster", ClusterOfManyRounds());
  const auto expect = [&](const char* config, const std::vector<const char*>& grids) {
    Scenario scenario(nullptr);
    scenario.run.job.load = ModelFile(scratch.Write("config.json", config));
    scenario.run.job.model = {.batch = 2, .sequence = 16};
    const Outcome alone = TrainAlone(scenario);
    scenario.run.planning.cluster = cluster;
    for (const char* text : grids) {
      const StrategyName name = ParseStrategy(fmt::format("grid:{}", text));
      scenario.run.planning.search.strategy = name;
      const Grid& grid = name.grid;
      EXPECT_TRUE(
          Agree(TrainOn(scenario, grid.dp * grid.tp * grid.pp * grid.sequence_ranks()), alone))
          << text << " of " << config;
    }
  };
  expect(R"({"model_type": "llama", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 22,
             "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2})",
         {"ulysses=2", "ulysses=3", "ulysses=4,zero=3", "cp=3", "cp=2,ulysses=2,zero=1",
          "tp=2,ulysses=2,sp=1", "tp=2,cp=2,sp=1", "pp=2,cp=2", "dp=2,cp=2,ulysses=2,zero=2"});
  expect(R"({"model_type": "gpt_oss", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 8,
             "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1,
             "head_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6})",
         {"ulysses=2", "cp=4", "cp=2,ulysses=2,ep=4", "cp=2,tp=2,ep=2,sp=1"});
}

}  // namespace
}  // namespace partita
