#include "planner/search/smallest.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "io/byte_size.h"
#include "planner/result.h"
#include "planner/search/auto_search.h"

namespace partita {
namespace {

// To the three digits that are printed, so that the figure serves as a limit.
double RoundedUp(double bytes) {
  const double unit = std::pow(10, std::floor(std::log10(bytes)) - 2);
  return std::ceil(bytes / unit) * unit;
}

}  // namespace

Assessment SmallestThatFits(SearchSpace& space) {
  const PlanRequest& request = space.request();
  std::vector<Assessment> tried;
  for (Candidate& candidate : SmallestCandidates(space))
    tried.push_back(Assess(request, std::move(candidate.solved.plan)));
  if (tried.empty()) {
    throw InputError(
        "{}: no stage's ranks can be arranged so as to split operators as these pins say. Pin "
        "fewer pieces, or ask for fewer `stages`",
        request.pins.source);
  }
  const auto peak = [](const Assessment& assessment) { return assessment.prediction.PeakBytes(); };
  // The tables do not see temporary buffers, which differ with the way of recomputing.
  if (request.step.training && request.options.recompute == RecomputePolicy::kAuto) {
    Plan plan = std::ranges::min_element(tried, {}, peak)->plan;
    for (const Recompute recompute : {Recompute::kNone, Recompute::kWhole}) {
      for (OperatorPlan& op : plan.operators) op.recompute = recompute;
      tried.push_back(Assess(request, plan));
    }
  }
  const int64_t least = peak(*std::ranges::min_element(tried, {}, peak));
  std::erase_if(tried, [](const Assessment& assessment) { return !assessment.fits; });
  if (!tried.empty()) {
    return std::move(*std::ranges::min_element(
        tried, {}, [](const Assessment& fitting) { return fitting.prediction.step_seconds; }));
  }
  const Device device = request.cluster.WeakestOf(RankRange(request.cluster.devices));
  throw NoPlanFits(
      fmt::format("no plan fits in {} for each device: the smallest needs {}. Use more devices, a "
                  "smaller batch or a lower precision",
                  FormatByteSize(request.MemoryLimit(device)), FormatByteSize(RoundedUp(least))));
}

}  // namespace partita
