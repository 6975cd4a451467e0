#include "planner/contest.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <ranges>
#include <utility>

#include "io/byte_size.h"
#include "planner/auto_search.h"
#include "planner/grid_search.h"

namespace partita {
namespace {

constexpr size_t kSimulatedGrids = 2;
// Grids this much slower than the best so far, by the tables, are not worth showing.
constexpr double kGridMargin = 1.25;
// Candidates this much slower than the best, by the tables, are not worth simulating.
constexpr double kFarBehind = 1.15;

struct Expert {
  StrategyName name;
  GridResult result;
};

std::vector<Expert> PlanExperts(SearchSpace& space) {
  const PlanRequest& request = space.request();
  std::vector<Expert> experts;
  if (request.pins.places() || !request.pins.cuts.empty() || request.cluster.devices == 1)
    return experts;
  double best = kInfeasible;
  const auto add = [&](const StrategyName& name) {
    best = std::min(
        best,
        experts.emplace_back(name, PlanGrid(space, GridOf(request, name))).result.table_seconds);
  };
  if (request.options.stages || request.options.interleave.value_or(1) == 1) {
    add({StrategyName::Kind::kData});
    add({StrategyName::Kind::kFsdp});
  }
  std::multimap<double, Grid> grids;
  for (const Grid& grid : ExpertGrids(space)) {
    if (space.OutOfTime()) break;
    double threshold = best * kGridMargin;
    if (grids.size() >= kSimulatedGrids)
      threshold = std::min(threshold, std::next(grids.begin(), kSimulatedGrids - 1)->first);
    const std::vector<Candidate> candidates = SolveGrid(space, grid, threshold);
    if (candidates.empty()) continue;
    best = std::min(best, grids.emplace(candidates[0].solved.seconds, grid)->first);
  }
  for (const auto& [seconds, grid] : grids | std::views::take(kSimulatedGrids))
    add({StrategyName::Kind::kGrid, grid});
  return experts;
}

// For when the tables found nothing that fits, which only the simulator can confirm.
Assessment SmallestThatFits(SearchSpace& space) {
  const PlanRequest& request = space.request();
  std::optional<int64_t> least;
  for (Candidate& candidate : SmallestCandidates(space)) {
    Assessment assessment = Assess(request, std::move(candidate.solved.plan));
    if (assessment.fits) return assessment;
    least = std::min(least.value_or(assessment.prediction.PeakBytes()),
                     assessment.prediction.PeakBytes());
  }
  if (!least) throw InputError("no mesh of these ranks allows all the pinned strategies together");
  const Device device = request.cluster.WeakestOf(RankRange(request.cluster.devices));
  throw NoPlanFits(
      fmt::format("no plan fits in {} for each device: the smallest needs {}. Use more devices, a "
                  "smaller batch or a lower precision",
                  FormatByteSize(request.MemoryLimit(device)), FormatByteSize(*least)));
}

}  // namespace

PlanResult HoldContest(const PlanRequest& request) {
  // Each thread has tables of its own, so the result does not depend on which is ahead.
  SearchSpace space(request);
  SearchSpace other_space(request);
  std::future<std::vector<Expert>> planned =
      std::async(std::launch::async, PlanExperts, std::ref(other_space));
  Shortlist shortlist = SearchAll(space);

  std::vector<Candidate>& candidates = shortlist.candidates;
  double table_seconds = candidates.empty() ? kInfeasible : candidates[0].solved.seconds;
  std::erase_if(candidates, [&](const Candidate& candidate) {
    return candidate.solved.seconds > kFarBehind * table_seconds;
  });
  std::vector<Assessment> entrants(candidates.size());
  std::atomic<size_t> next = 0;
  const auto realize = [&](SearchSpace& own) {
    for (size_t c = next++; c < candidates.size() && (c == 0 || !own.OutOfTime()); c = next++) {
      entrants[c] = Realize(own, std::move(candidates[c]));
    }
  };
  std::future<std::vector<Expert>> helped = std::async(std::launch::async, [&] {
    std::vector<Expert> experts = planned.get();
    realize(other_space);
    return experts;
  });
  realize(space);

  PlanResult result;
  for (auto& [name, grid] : helped.get()) {
    const Assessment& assessment = entrants.emplace_back(std::move(grid.assessment));
    result.baselines.push_back(
        {ToString(name), assessment.plan.microbatches, assessment.fits, assessment.prediction});
    table_seconds = std::min(table_seconds, grid.table_seconds);
  }
  std::erase_if(entrants, [](const Assessment& entrant) { return !entrant.fits; });
  if (entrants.empty()) entrants.push_back(SmallestThatFits(space));
  Assessment& winner = *std::ranges::min_element(
      entrants, {}, [](const Assessment& entrant) { return entrant.prediction.step_seconds; });
  result.plan = std::move(winner.plan);
  result.prediction = std::move(winner.prediction);
  result.fits = true;
  result.ran_out_of_time = space.OutOfTime();
  if (table_seconds < kInfeasible) {
    result.table_seconds = table_seconds;
    result.bound_seconds = std::min(shortlist.bound, table_seconds);
  }
  return result;
}

}  // namespace partita
