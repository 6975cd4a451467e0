#include "api/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

namespace partita {

// Gradients that overflow even at this scale are not finite in themselves.
constexpr double kLeastLossScale = 1e-4;

StepReport Trainer::Step(const Arrays& batch) {
  const Dataset data = OpenData(batch, session_);
  std::vector<int64_t> rows(session_.job().batch);
  session_.ranks().Together([&] {
    if (data.rows() != std::ssize(rows))
      throw InputError("the batch has {} rows, but the job was planned for {}", data.rows(),
                       rows.size());
  });
  std::iota(rows.begin(), rows.end(), 0);
  return Step(data, rows);
}

StepReport Trainer::Step(const Dataset& data, std::span<const int64_t> rows,
                         std::span<const int64_t> next_rows) {
  const auto start = std::chrono::steady_clock::now();
  const Job& job = session_.job();
  PARTITA_CHECK(std::ssize(rows) == job.batch);
  auto& [steps, updates, loss_scale] = state_;
  const bool scales = job.options.precision == DType::kFloat16;
  // The true count of labels is known only after the step, and the update corrects for it.
  const double seed = (scales ? loss_scale.value : 1) / job.step.slots;
  const bool is_adamw = job.options.optimizer == JobOptions::Optimizer::kAdamW;
  Executor::Settings settings{};
  settings[kLearningRate] = hyperparameters_.learning_rate.At(steps + 1, total_steps_);
  settings[kWeightDecay] = hyperparameters_.weight_decay.value_or(is_adamw ? 0.01 : 0);
  settings[kMomentum] = job.options.momentum;
  settings[kBeta1] = hyperparameters_.betas[0];
  settings[kBeta2] = hyperparameters_.betas[1];
  settings[kEpsilon] = hyperparameters_.epsilon;
  settings[kStep] = updates + 1;
  settings[kClipNorm] = job.options.clip;
  settings[kGradientUnit] = 1 / seed;

  std::optional<Session::Batch> next;
  if (!next_rows.empty()) next.emplace(data, next_rows, steps + 2);
  const Executor::Totals totals = session_.Run({data, rows, steps + 1}, settings, seed, next);
  StepReport report{
      .step = steps + 1,
      .loss = totals[kLossSum] / std::max(totals[kCount], 1.0),
      .gradient_norm = GradientNorm(settings.data(), totals.data()),
      .learning_rate = settings[kLearningRate],
      .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
      .gradient_factor = MeanGradientFactor(settings.data(), totals.data())};
  report.skipped = !std::isfinite(report.gradient_norm);
  if (!std::isfinite(report.loss) ||
      (report.skipped && (!scales || loss_scale.value < kLeastLossScale))) {
    throw SharedError(1,
                      fmt::format("step {}: the {} is not finite. Try a lower --lr, --clip or a "
                                  "wider --precision, and check the data",
                                  report.step, std::isfinite(report.loss) ? "gradient" : "loss"));
  }
  ++steps;
  if (scales) loss_scale.Update(report.skipped);
  if (!report.skipped) ++updates;
  return report;
}

}  // namespace partita
