#include "api/check/check_recording.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "api/session/routing.h"
#include "runtime/loss_scale.h"

namespace partita {
namespace {

// Unlike a Trainer's, this step leaves what is not finite for the comparison to find.
void TakeStep(Session& session, const WeightReader& weights, const Dataset& data,
              Recording& recording) {
  const Job& job = session.job();
  std::vector<int64_t> rows = Ascending(job.batch);
  const bool scales = job.options.precision == DType::kFloat16;
  Executor::Settings settings{};
  settings[kEpsilon] = 1;
  settings[kStep] = 1;
  for (LossScale scale;; scale.Update(/*overflowed=*/true)) {
    const double seed = (scales ? scale.value : 1) / job.step.slots;
    settings[kGradientUnit] = 1 / seed;
    const Executor::Totals totals = session.Run({data, rows, kRecordedStep}, settings, seed);
    recording.loss = totals[kLossSum] / std::max(totals[kCount], 1.0);
    recording.gradient_norm = GradientNorm(settings.data(), totals.data());
    recording.gradient_factor = MeanGradientFactor(settings.data(), totals.data());
    if (!scales || std::isfinite(recording.gradient_norm) || !std::isfinite(recording.loss) ||
        scale.value < LossScale::kLeast) {
      return;
    }
    if (!job.step.graph.updates.empty()) session.LoadWeights(weights);
  }
}

// The tensors that come of a sum over rows, of which each micro-batch has only its own part.
std::vector<bool> FindSumsOverRows(const StepGraph& step) {
  std::vector<bool> sums(step.types.size());
  for (const Operator& op : step.operators) {
    const bool reads_rows = std::ranges::any_of(
        op.inputs, [&](TensorId t) { return sums[t] || step.types[t].Has(Role::kBatch); });
    for (const TensorId t : op.outputs) sums[t] = reads_rows && !step.types[t].Has(Role::kBatch);
  }
  return sums;
}

}  // namespace

Recording RecordStep(Session& session, const WeightReader& weights, const Dataset& data) {
  const Job& job = session.job();
  const StepGraph& step = job.step;
  Recording recording{step, job.options.precision, job.batch != step.batch};
  TakeStep(session, weights, data, recording);
  recording.imbalance_weight = ImbalanceWeight(job);

  const auto keep = [&](std::map<std::string, Array>& arrays, TensorId t,
                        std::optional<Array> array) {
    if (array) arrays[step.tensor(t).name] = std::move(*array);
  };
  const bool in_parts = session.plan().microbatches > 1 && !recording.is_first_of_several;
  const std::vector<bool> sums_over_rows = FindSumsOverRows(step);
  for (const Operator& op : step.operators) {
    for (const TensorId t : op.outputs) {
      if (step.kinds[op.kind]->factors().is_private[step.uses[t].producer.index]) continue;
      if (!in_parts || !sums_over_rows[t]) keep(recording.values, t, session.TakeStored(t));
      if (step.uses[t].has_gradient && (!in_parts || step.types[t].Has(Role::kBatch)))
        keep(recording.gradients, t, session.TakeStored(t, /*is_gradient=*/true));
    }
  }
  for (const TensorId t : step.graph.TensorsOfKind(TensorKind::kParameter)) {
    if (step.uses[t].has_gradient)
      keep(recording.gradients, t, session.TakeStored(t, /*is_gradient=*/true));
  }
  for (const StateUpdate& update : step.graph.updates)
    keep(recording.states, update.parameter, session.Parameter(step.tensor(update.parameter).name));
  return recording;
}

}  // namespace partita
