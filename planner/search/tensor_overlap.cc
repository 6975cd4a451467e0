#include "planner/search/tensor_overlap.h"

#include <algorithm>
#include <future>
#include <map>
#include <utility>

#include "program/plan/slices.h"

namespace partita {
namespace {

constexpr int kMostOverlapSlices = 8;
constexpr int kMostEntrantsTried = 3;
// Of a stage's exposed traffic, slices seldom save more.
constexpr double kMostSavedShare = 0.6;
// A smaller gain is within the cost model's error, and not worth a longer program.
constexpr double kLeastGain = 1.002;

double SecondsOf(const Assessment& assessment) { return assessment.prediction.step_seconds; }

// The most exposed traffic on any stage that is tensor-parallel.
double TrafficToHide(const PlanRequest& request, const Assessment& assessment) {
  double seconds = 0;
  if (!assessment.fits || !request.cluster.overlaps) return seconds;
  for (int stage = 0; stage < std::ssize(assessment.plan.layouts); ++stage) {
    const double own = assessment.prediction.ranks[stage].traffic_seconds;
    if (own > seconds && IsTensorParallel(request.step, assessment.plan, stage)) seconds = own;
  }
  return seconds;
}

Assessment InSlices(const PlanRequest& request, Plan plan, int count) {
  plan.tp_overlap = count;
  return Assess(request, std::move(plan));
}

// True if the other is better, and is now the best.
bool Replaces(Assessment other, Assessment& best) {
  if (!other.fits || kLeastGain * SecondsOf(other) >= SecondsOf(best)) return false;
  best = std::move(other);
  return true;
}

}  // namespace

Assessment WithMoreOverlapSlices(const PlanRequest& request, Assessment assessment) {
  bool pays =
      assessment.plan.tp_overlap >= kFewestOverlapSlices && TrafficToHide(request, assessment) > 0;
  while (pays && assessment.plan.tp_overlap < kMostOverlapSlices)
    pays = Replaces(InSlices(request, assessment.plan, 2 * assessment.plan.tp_overlap), assessment);
  return assessment;
}

// Products that are too small to cut still have weights' gradients for traffic to run under.
Assessment WithTrafficHidden(const PlanRequest& request, Assessment assessment) {
  if (TrafficToHide(request, assessment) == 0) return assessment;
  // The last try is nearly always needed where the tables chose no slices, so there it starts now.
  const bool is_uncut = assessment.plan.tp_overlap == 0;
  std::future<Assessment> whole = std::async(is_uncut ? std::launch::async : std::launch::deferred,
                                             InSlices, std::cref(request), assessment.plan, 1);
  if (is_uncut) Replaces(InSlices(request, assessment.plan, kFewestOverlapSlices), assessment);
  assessment = WithMoreOverlapSlices(request, std::move(assessment));
  if (assessment.plan.tp_overlap <= kFewestOverlapSlices) Replaces(whole.get(), assessment);
  return assessment;
}

void AddEntrantsThatHideTraffic(const SearchSpace& space, std::vector<Assessment>& entrants) {
  const PlanRequest& request = space.request();
  double best = kInfeasible;
  std::multimap<double, size_t> by_promise;
  for (size_t e = 0; e < entrants.size(); ++e) {
    if (!entrants[e].fits) continue;
    const double seconds = SecondsOf(entrants[e]);
    best = std::min(best, seconds);
    const double gain = kMostSavedShare * TrafficToHide(request, entrants[e]);
    if (kLeastGain * (seconds - gain) < seconds) by_promise.emplace(seconds - gain, e);
  }
  int tried = 0;
  for (const auto& [promise, e] : by_promise) {
    if (promise >= best || tried++ == kMostEntrantsTried || space.OutOfTime()) break;
    Assessment hidden = WithTrafficHidden(request, entrants[e]);
    best = std::min(best, SecondsOf(hidden));
    if (hidden.plan.tp_overlap != entrants[e].plan.tp_overlap)
      entrants.push_back(std::move(hidden));
  }
}

}  // namespace partita
