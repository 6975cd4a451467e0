#include "planner/summary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "cost_model/operator_cost.h"
#include "io/byte_size.h"
#include "ops_info/blocks.h"
#include "ops_info/op_info.h"
#include "planner/pins.h"

namespace partita {
namespace {

constexpr size_t kMostBlocksShown = 12;

std::string Plural(int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string RanksOf(const Stage& stage) {
  const std::vector<int>& ranks = stage.ranks;
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  if (ranks == RankRange(ranks.size(), ranks[0]))
    return fmt::format("ranks {}-{}", ranks[0], ranks.back());
  return fmt::format("ranks {}", fmt::join(ranks, ","));
}

std::string_view ParallelismOf(Role role) {
  if (role == Role::kBatch) return "the batch (data parallel)";
  return role == Role::kSequence ? "the sequence (context or sequence parallel)"
                                 : "widths, heads or classes (tensor parallel)";
}

// What an axis splits, in how many of the stage's operators, and what it shards besides.
std::string DescribeAxis(const StepGraph& step, const Plan& plan, int stage, int axis) {
  std::map<std::string_view, int> splits;
  int operators = 0;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (plan.StageOf(op) != stage) continue;
    const int factor = plan.operators[op].strategy.At(axis);
    if (factor >= 0) ++splits[ParallelismOf(step.KindOf(op).roles[factor])];
    ++operators;
  }
  std::vector<std::string> parts;
  for (const auto& [what, count] : splits)
    parts.push_back(fmt::format("{} in {} of {} operators", what, count, operators));

  std::array<double, 4> at_level{};
  double elements = 0;
  for (const auto& [t, layouts] : plan.layouts[stage].parameters) {
    const auto shards = [&](Layout layout) {
      return layout.At(axis) >= 0 && layouts.use.At(axis) < 0;
    };
    at_level[shards(layouts.storage)    ? 3
             : shards(layouts.gradient) ? 2
             : shards(layouts.state)    ? 1
                                        : 0] += NumElements(step.tensor(t).shape);
    elements += NumElements(step.tensor(t).shape);
  }
  for (int level = 1; level <= 3; ++level) {
    const double percent = 100 * at_level[level] / elements;
    if (percent >= 0.5)
      parts.push_back(fmt::format("ZeRO {} for {:.0f}% of the weights", level, percent));
  }
  return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, "; "));
}

std::string DescribeTime(const RankPrediction& rank) {
  return fmt::format("{} compute, {} exposed traffic, {} bubble",
                     FormatSeconds(rank.compute_seconds), FormatSeconds(rank.traffic_seconds),
                     FormatSeconds(rank.bubble_seconds));
}

std::string DescribeStage(const PlanRequest& request, const PlanResult& result, int s) {
  const StepGraph& step = request.step;
  const Plan& plan = result.plan;
  const Stage& stage = plan.devices.stages()[s];
  std::set<int> blocks, recomputed;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    if (plan.StageOf(op) != s) continue;
    blocks.insert(step.operators[op].block);
    if (plan.operators[op].recompute != Recompute::kNone)
      recomputed.insert(step.operators[op].block);
  }
  const std::vector<OperatorId> layers = LayerBounds(step);
  const auto in_stage = std::count_if(layers.begin(), layers.end() - (layers.empty() ? 0 : 1),
                                      [&](OperatorId op) { return plan.StageOf(op) == s; });
  std::string text = fmt::format(
      "Stage {}: {}, mesh {}, {}{}{}\n", s, RanksOf(stage), ToString(stage.mesh),
      layers.empty() ? "" : Plural(in_stage, "layer", "layers") + ", ",
      Plural(blocks.size(), "block", "blocks"),
      recomputed.empty() ? "" : fmt::format(" of which {} recomputed", recomputed.size()));
  for (int axis = 0; axis < stage.mesh.axes(); ++axis) {
    text += fmt::format("  axis {}  {} ways: {}\n", axis, stage.mesh.shape()[axis],
                        DescribeAxis(step, plan, s, axis));
  }
  const RankPrediction& rank = result.prediction.ranks[s];
  std::vector<std::string> memory;
  for (int kind = 0; kind < kMemoryKinds; ++kind)
    memory.push_back(fmt::format("{} {}", FormatByteSize(rank.memory[kind]),
                                 NameOf(static_cast<MemoryKind>(kind))));
  const double reserved = request.cluster.DeviceOf(rank.rank).reserved_bytes;
  if (reserved > 0) memory.push_back(FormatByteSize(reserved) + " reserved");
  return text + fmt::format("  time    {}\n  memory  {}: {}\n", DescribeTime(rank),
                            FormatByteSize(rank.peak_bytes), fmt::join(memory, ", "));
}

// Each block as its operators with matrix products or weights, and how they are cut.
std::string DescribeBlocks(const StepGraph& step, const Plan& plan) {
  struct Run {
    std::vector<std::string> operators;
    std::string first_name;
    int count = 0;
  };
  std::vector<Run> runs;
  const std::vector<OperatorId> bounds = BlockBounds(step);
  for (size_t b = 0; b + 1 < bounds.size(); ++b) {
    Run run;
    for (OperatorId id = bounds[b]; id < bounds[b + 1]; ++id) {
      const OperatorKind& kind = step.KindOf(id);
      const bool reads_matrix = std::ranges::any_of(step.operators[id].inputs, [&](TensorId t) {
        return step.IsParameter(t) && step.types[t].rank > 1;
      });
      if (!reads_matrix &&
          !InfoOf(kind.node().op).WorkOf(TypesOf(kind.graph, kind.node())).products)
        continue;
      if (run.first_name.empty()) run.first_name = step.operators[id].name;
      const Mesh& mesh = plan.devices.stages()[plan.StageOf(id)].mesh;
      run.operators.push_back(kind.node().op + " " +
                              ToString(CutsOfInputs(kind, plan.operators[id].strategy, mesh)));
    }
    auto same = std::ranges::find(runs, run.operators, &Run::operators);
    ++(same == runs.end() ? runs.emplace_back(std::move(run)) : *same).count;
  }
  std::string text = "Blocks, with the cuts of their main operators' inputs:\n";
  for (const Run& run : runs | std::views::take(kMostBlocksShown)) {
    text += fmt::format("  {} x like {}\n      {}\n", run.count, run.first_name,
                        fmt::join(run.operators, "\n      "));
  }
  if (runs.size() > kMostBlocksShown)
    text +=
        fmt::format("  and {} more kinds, which -o writes out\n", runs.size() - kMostBlocksShown);
  return text;
}

std::string DescribeBaseline(const Baseline& baseline, const Prediction& chosen) {
  const Prediction& own = baseline.prediction;
  const std::string head = fmt::format(
      "  {}, {}: ", baseline.name, Plural(baseline.microbatches, "micro-batch", "micro-batches"));
  if (!baseline.fits)
    return head + fmt::format("does not fit, as it needs {}\n", FormatByteSize(own.PeakBytes()));
  return head + fmt::format("{} ({:.2f}x): {}\n", FormatSeconds(own.step_seconds),
                            own.step_seconds / chosen.step_seconds,
                            DescribeTime(
                                std::ranges::max(own.ranks, {}, &RankPrediction::compute_seconds)));
}

std::string DescribeStep(const PlanRequest& request, const PlanResult& result) {
  const StepGraph& step = request.step;
  const Plan& plan = result.plan;
  const double seconds = result.prediction.step_seconds;
  const int stages = plan.devices.stages().size();
  std::string text =
      fmt::format("Plan for {} of {}, batch {}: {}, {}", Plural(plan.ranks, "device", "devices"),
                  request.cluster.name, plan.batch, Plural(stages, "stage", "stages"),
                  Plural(plan.microbatches, "micro-batch", "micro-batches"));
  if (stages > 1) text += fmt::format(", {}", NameOf(plan.schedule));
  if (plan.chunks() > stages) text += fmt::format(" over {} chunks", plan.chunks());
  const double repeats = 1.0 * plan.batch / step.batch;
  const int64_t tokens = step.TokensInRow();
  const double flops = ProductFlops(step) * repeats / seconds / plan.ranks;
  const Device& device = request.cluster.device;
  const bool in_halves = std::ranges::any_of(step.types, IsHalf, &FactoredType::dtype);
  const double peak = in_halves ? device.peak_flops_16 : device.peak_flops_32;
  text += fmt::format("\n  step    {}, {:.0f} {}/s, {:.3g} TFLOP/s for each device{}\n",
                      FormatSeconds(seconds), std::max<int64_t>(tokens, 1) * plan.batch / seconds,
                      tokens > 0 ? "tokens" : "rows", flops / 1e12,
                      peak > 0 ? fmt::format(" ({:.0f}% utilisation)", 100 * flops / peak) : "");
  text += fmt::format("  memory  {} on the fullest device{}\n",
                      FormatByteSize(result.prediction.PeakBytes()),
                      result.fits ? "" : ", which DOES NOT FIT");
  if (request.LimitExceedsDevices()) {
    text += fmt::format("          --memory-limit is more than the {} that a device has\n",
                        FormatByteSize(device.memory_bytes));
  }
  int idle = plan.ranks;
  for (const Stage& stage : plan.devices.stages()) idle -= stage.ranks.size();
  if (idle > 0) text += fmt::format("  idle    {}\n", Plural(idle, "device", "devices"));
  if (result.Gap()) {
    text += fmt::format(
        "  search  {}{}, within {:.1f}% of the lower bound\n", FormatSeconds(result.search_seconds),
        result.ran_out_of_time ? " (stopped by the time limit)" : "", 100 * *result.Gap());
  }
  return text;
}

}  // namespace

std::string FormatSeconds(double seconds) {
  if (seconds >= 100) return fmt::format("{:.0f} s", seconds);
  if (seconds < 0.5e-6) return "0 s";
  if (seconds >= 0.9995) return fmt::format("{:.3g} s", seconds);
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3)
                              : fmt::format("{:.0f} us", seconds * 1e6);
}

double ProductFlops(const StepGraph& step) {
  std::vector<double> of_kind;
  for (const auto& kind : step.kinds) {
    double& flops = of_kind.emplace_back();
    for (const Node& node : kind->graph.nodes) {
      const Work work = InfoOf(node.op).WorkOf(TypesOf(kind->graph, node));
      if (work.products) flops += work.flops;
    }
  }
  double flops = 0;
  for (const Operator& op : step.operators) flops += of_kind[op.kind];
  return flops;
}

std::string Summarize(const PlanRequest& request, const PlanResult& result) {
  std::string text = DescribeStep(request, result);
  for (int s = 0; s < std::ssize(result.plan.layouts); ++s)
    text += DescribeStage(request, result, s);
  if (result.plan.ranks > std::ssize(result.plan.layouts))
    text += DescribeBlocks(request.step, result.plan);
  if (!result.baselines.empty()) text += "Baselines:\n";
  for (const Baseline& baseline : result.baselines)
    text += DescribeBaseline(baseline, result.prediction);
  return text;
}

std::string Explain(const PlanRequest& request, const Plan& plan, const std::string& pattern) {
  constexpr size_t kMostListed = 24;
  const StepGraph& step = request.step;
  std::string text;
  std::set<int> kinds;
  const std::vector<int> alike = FirstAlikeKinds(step);
  for (const OperatorId id : OperatorsMatching(pattern, step)) {
    const Operator& op = step.operators[id];
    if (!kinds.insert(alike[op.kind]).second) continue;
    const OperatorKind& kind = step.KindOf(id);
    const Stage& stage = plan.devices.stages()[plan.StageOf(id)];
    const Cuts chosen = CutsOfInputs(kind, plan.operators[id].strategy, stage.mesh);
    std::vector<StrategyCost> costs =
        ListStrategyCosts(kind, request.cluster, stage.ranks, plan.RowsOf(0));
    std::ranges::stable_sort(costs, {}, [](const StrategyCost& cost) {
      return cost.compute_seconds + cost.traffic_seconds;
    });
    text += fmt::format(
        "{}: {} {}\n  The plan cuts it {}. Alone, with its gradient, for one micro-batch:\n",
        op.name, kind.node().op,
        ToString(InfoOf(kind.node().op).Factors(TypesOf(kind.graph, kind.node()))),
        ToString(chosen));
    for (size_t i = 0; i < costs.size(); ++i) {
      const StrategyCost& cost = costs[i];
      // Equal cuts of the inputs may come of different factors, such as heads or their widths.
      const bool is_chosen = std::ranges::all_of(RankRange(kind.factors().size()), [&](int f) {
        return CutsOf(cost.strategy.strategy, f, cost.strategy.device_matrix) ==
               CutsOf(plan.operators[id].strategy, f, stage.mesh);
      });
      if (i >= kMostListed && !is_chosen) continue;
      text += fmt::format(
          "  {} {:<32} {:<16} {:>9} compute, {:>9} traffic ({})\n", is_chosen ? '*' : ' ',
          ToString(cost.cuts),
          ToString(cost.strategy.strategy, cost.strategy.device_matrix, kind.factors().names),
          FormatSeconds(cost.compute_seconds), FormatSeconds(cost.traffic_seconds),
          FormatByteSize(cost.traffic_bytes));
    }
    if (costs.size() > kMostListed)
      text += fmt::format("  These are the cheapest of {}.\n", costs.size());
  }
  return text;
}

}  // namespace partita
