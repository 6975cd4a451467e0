#include "planner/search/contest.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "planner/baselines/baselines.h"
#include "planner/search/auto_search.h"
#include "planner/search/smallest.h"

namespace partita {
namespace {

// Candidates this much slower than the best, by the tables, are not worth simulating.
constexpr double kFarBehind = 1.15;

}  // namespace

PlanResult HoldContest(const PlanRequest& request) {
  // Each thread has tables of its own, so the result does not depend on which is ahead.
  SearchSpace space(request);
  SearchSpace other_space(request);
  std::future<std::vector<SolvedBaseline>> planned =
      std::async(std::launch::async, PlanBaselines, std::ref(other_space));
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
  std::future<std::vector<SolvedBaseline>> helped = std::async(std::launch::async, [&] {
    std::vector<SolvedBaseline> baselines = planned.get();
    realize(other_space);
    return baselines;
  });
  realize(space);

  PlanResult result;
  for (auto& [name, grid, shown] : helped.get()) {
    const Assessment& assessment = entrants.emplace_back(std::move(grid.assessment));
    if (shown) {
      result.baselines.push_back(
          {ToString(name), assessment.plan.microbatches, assessment.fits, assessment.prediction});
    }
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
