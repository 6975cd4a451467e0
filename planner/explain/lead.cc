#include "planner/explain/lead.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>

#include "ops_info/step/routed_layers.h"
#include "planner/explain/experts.h"
#include "planner/explain/summary.h"

namespace partita {
namespace {

// A smaller share of the step is not worth a line.
constexpr double kLeastDifference = 0.005;

// Each is a subject, and what one plan has to say of it.
using Traits = std::vector<std::pair<std::string_view, std::string>>;

struct Contender {
  Traits compute, traffic, bubble;
};

int CountTensorParallel(const StepGraph& step, const Plan& plan) {
  int count = 0;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op) {
    const OperatorKind& kind = step.KindOf(op);
    const auto splits_weight = [&](int axis) {
      const int use = plan.operators[op].strategy.At(axis);
      return use >= 0 && kind.roles[use] == Role::kModel;
    };
    count += IsMainOperator(step, op) && std::ranges::any_of(RankRange(kMaxAxes), splits_weight);
  }
  return count;
}

Contender TraitsOf(const PlanRequest& request, const Plan& plan, const Prediction& prediction) {
  const int stages = plan.devices.stages().size();
  int recomputed = 0;
  double mean_compute = 0;
  for (int s = 0; s < stages; ++s) {
    recomputed += FactsOfStage(request, plan, s).recomputed_blocks;
    mean_compute += prediction.ranks[s].compute_seconds / stages;
  }
  const ExpertFacts experts = FactsOfExperts(request, plan).value_or(ExpertFacts());
  const double tokens = 1.0 * plan.RowsOf(0) * std::max<int64_t>(request.step.TokensInRow(), 1) /
                        plan.devices.stages()[0].ranks.size();
  return {
      .compute = {{"recomputed blocks", std::to_string(recomputed)},
                  {"the busiest stage over the mean",
                   fmt::format("{:.2f}", BusiestRank(prediction).compute_seconds / mean_compute)},
                  {"the experts' imbalance", fmt::format("{:.3g}", experts.imbalance)},
                  {"a rank's tokens in a micro-batch", fmt::format("{:.0f}", tokens)}},
      .traffic = {{"tokens travel", experts.capacity ? DescribeTravel(experts) : "nowhere"},
                  {"overlap of that", experts.overlaps ? "on" : "off"},
                  {"tensor parallel operators",
                   std::to_string(CountTensorParallel(request.step, plan))}},
      .bubble = {{"stages", std::to_string(stages)},
                 {"chunks in each", std::to_string(plan.chunks() / stages)},
                 {"micro-batches", std::to_string(plan.microbatches)},
                 {"the schedule", std::string(NameOf(plan.schedule))}}};
}

std::string Reason(double gain, std::string_view part, const Traits& own, const Traits& other) {
  std::vector<std::string> contrasts;
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i] != other[i])
      contrasts.push_back(
          fmt::format("{} {}, not {}", own[i].first, own[i].second, other[i].second));
  }
  return fmt::format("{} {} {}{}{}", FormatSeconds(std::abs(gain)), gain > 0 ? "less" : "more",
                     part, contrasts.empty() ? "" : ": ", fmt::join(contrasts, "; "));
}

}  // namespace

std::optional<Lead> LeadOverBestGrid(const PlanRequest& request, const PlanResult& result) {
  const Baseline* best = nullptr;
  for (const Baseline& baseline : result.baselines) {
    if (!baseline.fits || ParseStrategy(baseline.name).kind != StrategyName::Kind::kGrid) continue;
    if (best == nullptr || baseline.prediction.step_seconds < best->prediction.step_seconds)
      best = &baseline;
  }
  if (best == nullptr || RoutedOperators(request.step).empty()) return std::nullopt;
  const double step = result.prediction.step_seconds;
  Lead lead{best->name, best->prediction.step_seconds / step};
  if (lead.ratio < 1 + kLeastDifference) return std::nullopt;

  const Contender own = TraitsOf(request, result.plan, result.prediction);
  const Contender other = TraitsOf(request, best->plan, best->prediction);
  std::multimap<double, std::string, std::greater<>> reasons;
  const auto compare = [&](std::string_view part, double RankPrediction::* seconds,
                           Traits Contender::* traits) {
    const double gain =
        BusiestRank(best->prediction).*seconds - BusiestRank(result.prediction).*seconds;
    if (std::abs(gain) >= kLeastDifference * step)
      reasons.emplace(gain, Reason(gain, part, own.*traits, other.*traits));
  };
  compare("compute", &RankPrediction::compute_seconds, &Contender::compute);
  compare("exposed traffic", &RankPrediction::traffic_seconds, &Contender::traffic);
  compare("bubble", &RankPrediction::bubble_seconds, &Contender::bubble);
  std::ranges::copy(reasons | std::views::values, std::back_inserter(lead.reasons));
  return lead;
}

}  // namespace partita
