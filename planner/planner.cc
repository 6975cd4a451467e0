#include "planner/planner.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "io/byte_size.h"
#include "planner/auto_search.h"
#include "planner/grid_search.h"
#include "planner/random_plan.h"

namespace partita {
namespace {

constexpr size_t kSimulatedGrids = 2;
// Grids this much slower than the best so far, by the tables, are not worth showing.
constexpr double kGridMargin = 1.25;

void CheckOptions(const PlanRequest& request) {
  const SearchOptions& options = request.options;
  if (options.stages > request.cluster.devices) {
    throw InputError("--stages {} needs as many ranks, but there are {}", *options.stages,
                     request.cluster.devices);
  }
  if (options.microbatches > request.batch) {
    throw InputError("--microbatches {} is more than the batch's {} rows", *options.microbatches,
                     request.batch);
  }
  const bool is_auto = options.strategy.kind == StrategyName::Kind::kAuto;
  const int named_stages =
      options.strategy.kind == StrategyName::Kind::kGrid ? options.strategy.grid.pp : 1;
  if (options.interleave > 1 &&
      options.stages.value_or(is_auto ? request.cluster.devices : named_stages) == 1) {
    throw InputError("--interleave {} needs more than one stage", *options.interleave);
  }
  if ((request.pins.places() || !request.pins.cuts.empty()) && !is_auto) {
    throw InputError("--pins goes with --strategy auto, not {}", ToString(options.strategy));
  }
  if (request.pins.places() && (options.stages || options.interleave)) {
    throw InputError(
        "pins that place operators decide the stages: leave out --stages and --interleave");
  }
}

PlanResult ResultOf(Assessment assessment) {
  return {std::move(assessment.plan), std::move(assessment.prediction), assessment.fits};
}

// The simulator has the last word, among the search's best and the experts' layouts.
class Contest {
 public:
  explicit Contest(SearchSpace& space) : space_(space), request_(space.request()) {}

  PlanResult Run() {
    if (!request_.pins.places() && request_.pins.cuts.empty() && request_.cluster.devices > 1)
      EnterBaselines();
    Shortlist shortlist = SearchAll(space_, table_seconds_);
    for (Candidate& candidate : shortlist.candidates) {
      table_seconds_ = std::min(table_seconds_, candidate.solved.seconds);
      if (!best_ || !space_.OutOfTime()) Enter(Realize(space_, std::move(candidate)));
    }
    if (!best_) EnterSmallest();
    PlanResult result = ResultOf(std::move(*best_));
    if (table_seconds_ < kInfeasible) {
      result.table_seconds = table_seconds_;
      result.bound_seconds = std::min(shortlist.bound, table_seconds_);
    }
    result.ran_out_of_time = space_.OutOfTime();
    result.baselines = std::move(baselines_);
    return result;
  }

 private:
  void Enter(Assessment assessment) {
    if (assessment.fits &&
        (!best_ || assessment.prediction.step_seconds < best_->prediction.step_seconds)) {
      best_ = std::move(assessment);
    }
  }

  void EnterBaseline(const StrategyName& name) {
    GridResult result = PlanGrid(space_, GridOf(request_, name));
    const Assessment& assessment = result.assessment;
    baselines_.push_back(
        {ToString(name), assessment.plan.microbatches, assessment.fits, assessment.prediction});
    table_seconds_ = std::min(table_seconds_, result.table_seconds);
    Enter(std::move(result.assessment));
  }

  void EnterBaselines() {
    if (request_.options.stages || request_.options.interleave.value_or(1) == 1) {
      EnterBaseline({StrategyName::Kind::kData});
      EnterBaseline({StrategyName::Kind::kFsdp});
    }
    std::multimap<double, Grid> grids;
    for (const Grid& grid : ExpertGrids(space_)) {
      if (space_.OutOfTime()) break;
      double threshold =
          (grids.empty() ? table_seconds_ : std::min(table_seconds_, grids.begin()->first)) *
          kGridMargin;
      if (grids.size() >= kSimulatedGrids)
        threshold = std::min(threshold, std::next(grids.begin(), kSimulatedGrids - 1)->first);
      const std::vector<Candidate> candidates = SolveGrid(space_, grid, threshold);
      if (!candidates.empty()) grids.emplace(candidates[0].solved.seconds, grid);
    }
    for (const auto& [seconds, grid] : grids | std::views::take(kSimulatedGrids))
      EnterBaseline({StrategyName::Kind::kGrid, grid});
  }

  void EnterSmallest() {
    std::optional<int64_t> least;
    for (Candidate& candidate : SmallestCandidates(space_)) {
      Assessment assessment = Assess(request_, std::move(candidate.solved.plan));
      least = std::min(least.value_or(assessment.prediction.PeakBytes()),
                       assessment.prediction.PeakBytes());
      Enter(std::move(assessment));
    }
    if (best_) return;
    if (!least)
      throw InputError("no mesh of these ranks allows all the pinned strategies together");
    throw NoPlanFits(fmt::format(
        "no plan fits in {} for each device: the smallest needs {}. Use more devices, a smaller "
        "batch or a lower precision",
        FormatByteSize(
            request_.MemoryLimit(request_.cluster.WeakestOf(RankRange(request_.cluster.devices)))),
        FormatByteSize(*least)));
  }

  SearchSpace& space_;
  const PlanRequest& request_;
  std::optional<Assessment> best_;
  double table_seconds_ = kInfeasible;
  std::vector<Baseline> baselines_;
};

PlanResult Search(const PlanRequest& request) {
  SearchSpace space(request);
  const StrategyName& name = request.options.strategy;
  if (name.kind == StrategyName::Kind::kAuto) return Contest(space).Run();
  if (name.kind == StrategyName::Kind::kRandom) return PredictPlan(request, RandomPlan(space));
  return ResultOf(PlanGrid(space, GridOf(request, name)).assessment);
}

}  // namespace

std::optional<double> PlanResult::Gap() const {
  if (!table_seconds) return std::nullopt;
  return *table_seconds / *bound_seconds - 1;
}

PlanResult FindPlan(const PlanRequest& request) {
  CheckOptions(request);
  const auto start = std::chrono::steady_clock::now();
  PlanResult result = Search(request);
  result.search_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

PlanResult PredictPlan(const PlanRequest& request, Plan plan) {
  return ResultOf(Assess(request, std::move(plan)));
}

}  // namespace partita
