#include "api/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <limits>
#include <numeric>

#include "api/session/base_weights.h"
#include "api/session/routing.h"
#include "frontend/model_files.h"
#include "frontend/weight_files.h"
#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

constexpr double kUsualRate = 1e-3;
// At the usual rate, a few steps undo much of what a pretrained model has learned.
constexpr double kFineTuningRate = 2e-5;
// An adapter moves its layer far less at the same rate.
constexpr double kAdapterRate = 2e-4;

double LossOf(const Executor::Totals& totals) {
  return totals[kLossSum] / std::max(totals[kCount], 1.0);
}

// Masks hold infinities by design, so only a field in which some rows have none is blamed for one.
std::string RowThatIsNotFinite(const Dataset& data, std::span<const int64_t> rows) {
  for (const DataField& field : data.fields()) {
    if (!IsFloat(field.dtype)) continue;
    std::string suspect;
    bool has_finite_row = false;
    for (const int64_t row : rows) {
      bool is_finite = true;
      for (const double value : data.Read(field.name, {&row, 1}).ToDoubles()) {
        if (std::isfinite(value)) continue;
        is_finite = false;
        if (!suspect.empty() && !std::isnan(value)) continue;
        suspect = fmt::format("Row {} of the data's '{}' holds {} as {}", row, field.name, value,
                              NameOf(field.dtype));
        if (std::isnan(value)) return suspect;
      }
      has_finite_row |= is_finite;
    }
    if (!suspect.empty() && (has_finite_row || rows.size() == 1)) return suspect;
  }
  return "";
}

}  // namespace

bool IsFineTuning(const Session& session) {
  namespace fs = std::filesystem;
  const Model& model = session.job().model;
  const std::string& weights = session.weights_option();
  if (weights == kRandomSource) return false;
  if (ConfigPathOf(model)) return !weights.empty() || model.weights;
  std::error_code ignored;
  if (fs::is_directory(weights, ignored)) return true;
  return fs::path(weights).filename().string().starts_with(kWeightsFile) &&
         fs::exists(fs::path(weights).replace_filename(kConfigFile), ignored);
}

Hyperparameters WithDefaultRate(Hyperparameters hyperparameters, const Session& session) {
  LearningRate& rate = hyperparameters.learning_rate;
  if (rate.peak) return hyperparameters;
  rate.peak = session.job().model.adapters ? kAdapterRate
              : IsFineTuning(session)      ? kFineTuningRate
                                           : kUsualRate;
  if (rate.decay != LearningRate::Decay::kConstant && rate.least > *rate.peak) {
    throw SharedError(2, fmt::format("`min-lr={}` is above the default rate of {}; give `lr`",
                                     rate.least, *rate.peak));
  }
  return hyperparameters;
}

std::string NotFiniteMessage(const Ranks& ranks, int64_t step, const char* what,
                             const Dataset& data, std::span<const int64_t> rows) {
  const std::string bad_row = ranks.OnFirst([&] { return RowThatIsNotFinite(data, rows); });
  return fmt::format("step {}: the {} is not finite. {}", step, what,
                     bad_row.empty()
                         ? "Try a lower `lr`, `clip` or a wider `precision`, and check the data"
                         : bad_row);
}

Trainer::Trainer(Session& session, Hyperparameters hyperparameters, int64_t total_steps)
    : session_(session),
      hyperparameters_(WithDefaultRate(hyperparameters, session)),
      total_steps_(total_steps),
      backup_(session) {}

Executor::Settings Trainer::SettingsOfNextStep() const {
  const JobOptions& job = session_.job().options;
  Executor::Settings settings{};
  settings[kLearningRate] = hyperparameters_.learning_rate.At(state_.steps + 1, total_steps_);
  settings[kWeightDecay] =
      hyperparameters_.weight_decay.value_or(InfoOf(job.optimizer).DefaultWeightDecay());
  settings[kMomentum] = MomentumOf(job);
  settings[kBeta1] = hyperparameters_.betas[0];
  settings[kBeta2] = hyperparameters_.betas[1];
  settings[kEpsilon] = hyperparameters_.epsilon;
  settings[kStep] = state_.updates + 1;
  settings[kClipNorm] = job.clip;
  return settings;
}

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
  const bool scales = job.options.precision == DType::kFloat16;
  Executor::Settings settings = SettingsOfNextStep();
  StepReport report{.step = state_.steps + 1, .learning_rate = settings[kLearningRate]};
  std::optional<Session::Batch> next;
  if (!next_rows.empty()) next.emplace(data, next_rows, report.step + 1);

  // Where gradients overflow depends on the plan, so a step that was skipped would make what the
  // model learns depend on it too. The optimizer does nothing with such gradients.
  LossScale scale = state_.loss_scale;
  backup_.Take();
  for (;; ++report.retries) {
    // The true count of labels is known only after the step, and the update corrects for it.
    const double seed = (scales ? scale.value : 1) / job.step.slots;
    settings[kGradientUnit] = 1 / seed;
    const Executor::Totals totals = session_.Run({data, rows, report.step}, settings, seed, next);
    report.loss = LossOf(totals);
    report.gradient_norm = GradientNorm(settings.data(), totals.data());
    report.gradient_factor = MeanGradientFactor(settings.data(), totals.data());
    const bool has_loss = std::isfinite(report.loss);
    if (has_loss && std::isfinite(report.gradient_norm)) break;
    backup_.PutBack();
    // The scale has no part in the loss itself.
    if (!has_loss || !scales || scale.value < LossScale::kLeast) {
      throw NotFiniteError(NotFiniteMessage(session_.ranks(), report.step,
                                            has_loss ? "gradient" : "loss", data, rows));
    }
    scale.Update(/*overflowed=*/true);
  }
  if (scales) scale.Update(/*overflowed=*/false);
  report.routing = session_.routing();
  if (report.routing) MoveRoutingBiases(*report.routing, session_);
  state_ = {report.step, state_.updates + 1, scale};
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

double Trainer::Rehearse(const Dataset& data, std::span<const int64_t> rows) {
  const Ranks::Activity activity = session_.ranks().Doing("Trying the weights");
  Executor::Settings settings = SettingsOfNextStep();
  // The gradient's norm is then not finite, so the optimizer does nothing.
  settings[kGradientUnit] = std::numeric_limits<double>::quiet_NaN();
  backup_.Take();
  const Executor::Totals totals =
      session_.Run({data, rows, state_.steps + 1}, settings, 1.0 / session_.job().step.slots);
  backup_.PutBack();
  return LossOf(totals);
}

}  // namespace partita
