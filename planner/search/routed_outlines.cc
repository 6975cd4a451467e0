#include "planner/search/routed_outlines.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "ops_info/step/blocks.h"
#include "planner/stage/routed_meshes.h"

namespace partita {
namespace {

// With fewer, a GPU's products are short and its kernels' launches show.
constexpr int64_t kFewestTokensForRank = 1024;
constexpr double kCapacitySteps = 20;  // For each even share.
constexpr int kMostCapacitiesTried = 4;
constexpr int kMostKeepingRounds = 8;

int BatchWaysOf(const SearchSpace& space, const Outline& outline, const Outline::Group& stage) {
  return BatchWays(stage.ranks.size(), RowsOf(space.request().batch, outline.microbatches));
}

// A block's operators, and whether routed experts are among them.
struct Block {
  OperatorRange range;
  bool is_routed = false;
};

// For each stage, the whole blocks that it recomputes. The routed ones gain most, and come last.
std::vector<std::vector<Block>> RecomputedBlocksOf(const StepGraph& step, const Plan& plan) {
  std::vector<std::vector<Block>> blocks(plan.layouts.size());
  const std::vector<OperatorId> bounds = BlockBounds(step);
  for (size_t b = 0; b + 1 < bounds.size(); ++b) {
    Block block{{bounds[b], bounds[b + 1]}};
    bool recomputes = false;
    for (OperatorId op = bounds[b]; op < bounds[b + 1]; ++op) {
      recomputes |= plan.operators[op].recompute != Recompute::kNone;
      block.is_routed |= IsRouted(step.KindOf(op));
    }
    if (recomputes && plan.operators[bounds[b]].chunk == plan.operators[bounds[b + 1] - 1].chunk)
      blocks[plan.StageOf(bounds[b])].push_back(block);
  }
  for (std::vector<Block>& own : blocks) std::ranges::stable_sort(own, {}, &Block::is_routed);
  return blocks;
}

void Keep(const Block& block, Plan& plan) {
  for (OperatorId op = block.range.first; op < block.range.last; ++op)
    plan.operators[op].recompute = Recompute::kNone;
}

// In each round, every stage tries to keep one block more. Where that overflows, the stage gives up
// on blocks of that sort.
Assessment WithMoreBlocksKept(const PlanRequest& request, Assessment assessment) {
  std::vector<std::vector<Block>> untried = RecomputedBlocksOf(request.step, assessment.plan);
  Plan fitting = assessment.plan;
  bool has_changed = false;
  for (int round = 0; round < kMostKeepingRounds; ++round) {
    if (std::ranges::all_of(untried, &std::vector<Block>::empty)) break;
    Plan plan = fitting;
    for (const std::vector<Block>& blocks : untried) {
      if (!blocks.empty()) Keep(blocks.back(), plan);
    }
    const Assessment tried = Assess(request, std::move(plan));
    for (int s = 0; s < std::ssize(untried); ++s) {
      if (untried[s].empty()) continue;
      const Block block = untried[s].back();
      untried[s].pop_back();
      if (Overflow(request, tried, s) <= 0) {
        Keep(block, fitting);
        has_changed = true;
      } else {
        std::erase_if(untried[s],
                      [&](const Block& other) { return other.is_routed == block.is_routed; });
      }
    }
  }
  if (!has_changed) return assessment;
  Assessment kept = Assess(request, std::move(fitting));
  const bool gains =
      kept.fits && kept.prediction.step_seconds <= assessment.prediction.step_seconds;
  return gains ? std::move(kept) : std::move(assessment);
}

Assessment WithMostCapacity(const PlanRequest& request, Assessment assessment) {
  const double least = assessment.plan.exchange.capacity;
  if (least >= kMostCapacity) return assessment;
  if (!HasExchange(request.step, assessment.plan)) {
    assessment.plan.exchange = {};
    return assessment;
  }
  Plan plan = assessment.plan;
  plan.exchange.capacity = kMostCapacity;
  for (int tries = 0; tries < kMostCapacitiesTried && plan.exchange.capacity > least; ++tries) {
    Assessment wider = Assess(request, plan);
    if (wider.fits) return wider;
    // Memory grows nearly in step with the capacity, until buffers hold the worst case.
    double share = 1;
    for (int s = 0; s < std::ssize(wider.prediction.ranks); ++s) {
      const double spare = -Overflow(request, assessment, s), over = Overflow(request, wider, s);
      if (over > 0) share = std::min(share, spare / (spare + over));
    }
    const double between = std::lerp(least, plan.exchange.capacity, share);
    plan.exchange.capacity = std::floor(between * kCapacitySteps) / kCapacitySteps;
  }
  return assessment;
}

}  // namespace

std::vector<Outline> RoutedOutlines(SearchSpace& space, Outline outline) {
  for (Outline::Group& stage : outline.stages) {
    if (space.TakesRoutedMeshes())
      stage.meshes = space.MeshesForExperts(stage.ranks.size(), BatchWaysOf(space, outline, stage));
  }
  std::vector<Outline> outlines = {outline};
  const PlanRequest& request = space.request();
  if (request.cluster.overlaps && request.step.training && outline.microbatches > 1 &&
      outline.stages[0].ranks.size() > 1) {
    outlines.emplace_back(std::move(outline)).overlaps_exchange = true;
  }
  return outlines;
}

std::vector<Outline> RoutedNeighbours(SearchSpace& space,
                                      const std::vector<Candidate>& candidates) {
  const std::vector<int> counts = MicrobatchCounts(space.request());
  std::set<std::pair<size_t, int>> known;  // Stages and micro-batches.
  std::vector<Outline> outlines;
  for (const Candidate& candidate : candidates | std::views::take(2)) {
    Outline outline = candidate.outline;
    outline.schedule = space.request().options.schedule.value_or(ScheduleKind::k1F1B);
    outline.overlaps_exchange = false;
    for (const int least : {outline.microbatches, 2 * outline.microbatches}) {
      const auto count = std::ranges::lower_bound(counts, least);
      if (count == counts.end() || !known.emplace(outline.stages.size(), *count).second) continue;
      outline.microbatches = *count;
      std::ranges::move(RoutedOutlines(space, outline), std::back_inserter(outlines));
    }
  }
  return outlines;
}

bool IsSpreadTooThin(const SearchSpace& space, const Outline& outline) {
  const PlanRequest& request = space.request();
  const int64_t ranks = outline.stages[0].ranks.size();
  const int64_t rows = RowsOf(request.batch, outline.microbatches);
  return space.TakesRoutedMeshes() && ranks > rows * request.cluster.devices_per_node &&
         rows * request.step.TokensInRow() < kFewestTokensForRank * ranks;
}

std::vector<MeshOption> FinerRoutedMeshes(SearchSpace& space, const Candidate& candidate,
                                          int stage) {
  const Mesh& chosen = candidate.solved.meshes[stage].mesh;
  const int ways = BatchWaysOf(space, candidate.outline, candidate.outline.stages[stage]);
  const int most_for_row = space.request().cluster.devices_per_node;
  std::vector<MeshOption> options;
  for (int fewer = ways - 1; fewer > 0 && chosen.size() / fewer <= most_for_row; --fewer) {
    if (ways % fewer != 0) continue;
    for (const MeshOption& option : space.MeshesForExperts(chosen.size(), fewer)) {
      const int replicas = chosen.axes() > 1 ? chosen.shape()[0] : 1;
      if (option.mesh.axes() > 1 &&
          (option.mesh.shape()[0] == replicas || fewer == option.mesh.shape()[0]))
        options.push_back(option);
    }
  }
  return options;
}

Assessment WithMemorySpent(const PlanRequest& request, Assessment assessment) {
  if (!assessment.fits || RoutedOperators(request.step).empty()) return assessment;
  if (request.options.recompute == RecomputePolicy::kAuto)
    assessment = WithMoreBlocksKept(request, std::move(assessment));
  return WithMostCapacity(request, std::move(assessment));
}

}  // namespace partita
