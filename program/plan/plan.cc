#include "program/plan/plan.h"

#include <algorithm>
#include <array>

namespace partita {

constexpr std::array<std::string_view, 3> kScheduleNames = {"gpipe", "1f1b", "zero-bubble"};

std::string_view NameOf(ScheduleKind kind) { return kScheduleNames[static_cast<int>(kind)]; }

ScheduleKind ParseSchedule(std::string_view name) {
  const auto found = std::ranges::find(kScheduleNames, name);
  if (found == kScheduleNames.end()) {
    throw InputError("the schedule '{}' is none of gpipe, 1f1b and zero-bubble", name);
  }
  return static_cast<ScheduleKind>(found - kScheduleNames.begin());
}

int64_t Plan::RowsOf(int microbatch) const {
  return FirstRowOf(microbatch + 1) - FirstRowOf(microbatch);
}

int64_t Plan::FirstRowOf(int microbatch) const {
  return microbatch * (batch / microbatches) + std::min<int64_t>(microbatch, batch % microbatches);
}

void OffloadAll(const StepGraph& step, Offload what, Plan& plan) {
  if (!step.training) return;
  for (OperatorPlan& op : plan.operators) op.offload |= what.activations;
  for (StageLayouts& stage : plan.layouts) {
    for (auto& [t, layouts] : stage.parameters)
      layouts.state_on_host |= what.optimizer && step.uses[t].has_gradient;
  }
}

bool GoesRound(const Plan& plan) {
  const int stages = plan.devices.stages().size();
  for (int chunk = 0; chunk < plan.chunks(); ++chunk) {
    if (plan.chunk_stages[chunk] != chunk % stages) return false;
  }
  return plan.chunks() % stages == 0;
}

bool HasExchange(const StepGraph& step, const Plan& plan) {
  for (OperatorId op = 0; op < std::ssize(plan.operators); ++op) {
    if (step.KindOf(op).ExchangeAxes(plan.operators[op].strategy) != 0) return true;
  }
  return false;
}

bool TakesTurns(const StepGraph& step, const Plan& plan) {
  const bool alternates = plan.schedule != ScheduleKind::kGPipe || plan.layouts.size() == 1;
  return plan.exchange.overlaps && step.training && plan.microbatches > 1 && alternates &&
         GoesRound(plan) && HasExchange(step, plan);
}

Layout SharedLayout(const StepGraph& step, const Plan& plan, int stage, TensorId tensor) {
  const std::map<TensorId, Layout>& shared = plan.layouts[stage].shared;
  if (const auto found = shared.find(tensor); found != shared.end()) return found->second;
  const auto [producer, index] = step.uses[tensor].producer;
  if (plan.StageOf(producer) != stage) return {};
  const Layout strategy = plan.operators[producer].strategy;
  return step.KindOf(producer).factors().OutputLayout(strategy, index).WithoutPartial();
}

std::vector<Crossing> FindCrossings(const StepGraph& step, const Plan& plan) {
  std::vector<Crossing> crossings;
  for (TensorId t = 0; t < std::ssize(step.uses); ++t) {
    const OperatorId producer = step.uses[t].producer.op;
    if (producer == kNone) continue;
    std::map<int, Crossing> by_stage;
    for (const auto [reader, index] : step.uses[t].readers) {
      if (plan.StageOf(reader) == plan.StageOf(producer)) continue;
      const int chunk = plan.operators[reader].chunk;
      Crossing& crossing =
          by_stage.try_emplace(plan.StageOf(reader), t, plan.operators[producer].chunk, chunk)
              .first->second;
      crossing.to_chunk = std::min(crossing.to_chunk, chunk);
      crossing.returns_gradient |= step.KindOf(reader).input_gradients[index] != kNone;
    }
    for (const auto& [stage, crossing] : by_stage) crossings.push_back(crossing);
  }
  return crossings;
}

}  // namespace partita
