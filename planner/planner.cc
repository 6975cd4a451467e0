#include "planner/planner.h"

#include <chrono>
#include <utility>

#include "planner/baselines/grid_search.h"
#include "planner/baselines/random_plan.h"
#include "planner/search/contest.h"
#include "planner/search/routed_outlines.h"
#include "planner/search/tensor_overlap.h"

namespace partita {
namespace {

void CheckOptions(const PlanRequest& request) {
  const SearchOptions& options = request.options;
  if (options.stages > request.cluster.devices) {
    throw InputError("`stages={}` needs as many ranks, but there are {}", *options.stages,
                     request.cluster.devices);
  }
  if (options.microbatches > request.batch) {
    throw InputError("`microbatches={}` is more than the batch's {} rows", *options.microbatches,
                     request.batch);
  }
  const bool is_auto = options.strategy.kind == StrategyName::Kind::kAuto;
  const int named_stages =
      options.strategy.kind == StrategyName::Kind::kGrid ? options.strategy.grid.pp : 1;
  if (options.interleave > 1 &&
      options.stages.value_or(is_auto ? request.cluster.devices : named_stages) == 1) {
    throw InputError("`interleave={}` needs more than one stage", *options.interleave);
  }
  if ((request.pins.places() || !request.pins.cuts.empty()) && !is_auto) {
    throw InputError("`pins` goes with `strategy=auto`, not {}", ToString(options.strategy));
  }
  if (request.pins.places() && (options.stages || options.interleave)) {
    throw InputError(
        "pins that place operators decide the stages: leave out `stages` and `interleave`");
  }
}

PlanResult ResultOf(Assessment assessment) {
  return {std::move(assessment.plan), std::move(assessment.prediction), assessment.fits};
}

PlanResult Search(const PlanRequest& request) {
  const StrategyName& name = request.options.strategy;
  if (name.kind == StrategyName::Kind::kAuto) return HoldContest(request);
  SearchSpace space(request);
  if (name.kind == StrategyName::Kind::kRandom) return PredictPlan(request, RandomPlan(space));
  Assessment named = PlanGrid(space, GridOf(request, name)).assessment;
  return ResultOf(WithMostCapacity(request, WithMoreOverlapSlices(request, std::move(named))));
}

}  // namespace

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
