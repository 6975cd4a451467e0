#include "planner/search/contest.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <iterator>
#include <utility>

#include "cost_model/host_link.h"
#include "planner/baselines/baselines.h"
#include "planner/search/auto_search.h"
#include "planner/search/host_rivals.h"
#include "planner/search/routed_outlines.h"
#include "planner/search/smallest.h"
#include "planner/search/tensor_overlap.h"

namespace partita {
namespace {

// Candidates this much slower than the best, by the tables, are not worth simulating.
constexpr double kFarBehind = 1.15;
// The tables are seldom off by more than this.
constexpr double kMisleading = 1.1;
// A plan that is this far behind its tables has likely paid for memory that they did not count.
constexpr double kCostOfShortage = 1.07;

double SecondsOf(const Assessment& entrant) {
  return entrant.fits ? entrant.prediction.step_seconds : kInfeasible;
}

// The tables' favourite may be short of memory only once it is lowered. If that costs it much, it
// also tries to make room by offloading.
Assessment RealizeFavourite(SearchSpace& space, Candidate candidate) {
  const PlanRequest& request = space.request();
  Assessment plain = Realize(space, candidate);
  const auto recomputes = [](const OperatorPlan& op) { return op.recompute != Recompute::kNone; };
  if (candidate.outline.may_offload || request.options.offload ||
      !HasHost(request.cluster.device) ||
      SecondsOf(plain) <= kCostOfShortage * candidate.solved.seconds ||
      (plain.fits && std::ranges::none_of(plain.plan.operators, recomputes)) || space.OutOfTime())
    return plain;
  candidate.outline.may_offload = true;
  Assessment offloading = Realize(space, std::move(candidate));
  return kGainOfHost * SecondsOf(offloading) < SecondsOf(plain) ? std::move(offloading)
                                                                : std::move(plain);
}

// The tables price a pipeline by its slowest stage. That flatters one whose stages are slow at
// different times, as where one computes and another updates large embeddings. So if the simulator
// finds all entrants far behind the tables' promise, the best plan without a pipeline joins them.
void AddOneStageIfMisled(SearchSpace& space, double promised, std::vector<Assessment>& entrants) {
  double best = kInfeasible;
  for (const Assessment& entrant : entrants) best = std::min(best, SecondsOf(entrant));
  if (best <= kMisleading * promised) return;
  std::vector<Candidate> candidates = SearchOneStage(space, best);
  if (candidates.empty()) return;
  entrants.push_back(WithTrafficHidden(space.request(), Realize(space, std::move(candidates[0]))));
}

// The fastest entrant, once it has the capacity that fits. That costs a little time, which may put
// another ahead.
Assessment& Winner(const PlanRequest& request, std::vector<Assessment>& entrants) {
  std::vector<bool> is_settled(entrants.size());
  for (;;) {
    const auto best = std::ranges::min_element(entrants, {}, SecondsOf);
    if (is_settled[best - entrants.begin()]) return *best;
    is_settled[best - entrants.begin()] = true;
    *best = WithMostCapacity(request, std::move(*best));
  }
}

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
  const bool favours_pipeline = !candidates.empty() && candidates[0].outline.stages.size() > 1;
  std::vector<Assessment> entrants(candidates.size());
  std::atomic<size_t> next = 0;
  const auto realize = [&](SearchSpace& own) {
    for (size_t c = next++; c < candidates.size() && (c == 0 || !own.OutOfTime()); c = next++) {
      entrants[c] = (c == 0 ? RealizeFavourite : Realize)(own, std::move(candidates[c]));
    }
  };
  std::future<std::vector<SolvedBaseline>> helped = std::async(std::launch::async, [&] {
    std::vector<SolvedBaseline> baselines = planned.get();
    realize(other_space);
    return baselines;
  });
  realize(space);

  std::vector<std::pair<std::string, size_t>> shown_entrants;
  std::vector<Outline> grids;
  for (auto& [name, grid, shown] : helped.get()) {
    grids.push_back(BaselineOutline(request, name, grid.assessment.plan));
    if (shown) shown_entrants.emplace_back(ToString(name), entrants.size());
    entrants.push_back(std::move(grid.assessment));
    table_seconds = std::min(table_seconds, grid.table_seconds);
  }
  if (!entrants.empty()) {
    const Assessment& leader = *std::ranges::min_element(entrants, {}, SecondsOf);
    std::ranges::move(RivalsOnHost(space, other_space, leader, grids),
                      std::back_inserter(entrants));
  }
  AddEntrantsThatHideTraffic(space, entrants);
  if (favours_pipeline) AddOneStageIfMisled(space, table_seconds, entrants);
  if (std::ranges::none_of(entrants, &Assessment::fits))
    entrants.push_back(SmallestThatFits(space));
  Assessment& winner = Winner(request, entrants);

  PlanResult result;
  for (const auto& [name, place] : shown_entrants) {
    const auto& [plan, prediction, fits] = entrants[place];
    result.baselines.push_back({name, plan.microbatches, fits, prediction, plan});
  }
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
