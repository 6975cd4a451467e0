#include "api/train.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "api/agreement.h"
#include "api/metrics_file.h"
#include "api/option_checks.h"
#include "api/save.h"
#include "api/trace.h"
#include "io/file.h"
#include "runtime/data/batch_order.h"

namespace partita {
namespace {

int64_t TotalSteps(const TrainOptions& options, const BatchOrder& order) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t by_epochs = options.epochs.value_or(1) * order.steps_per_epoch();
  return std::min(options.steps.value_or(by_epochs), by_epochs);
}

Facts FactsOf(const TrainOptions& options, int64_t rows) {
  const Hyperparameters& numbers = options.hyperparameters;
  const LearningRate& rate = numbers.learning_rate;
  const CheckpointOptions& checkpoints = options.checkpoints;
  return {{"the data's rows", fmt::to_string(rows)},
          {"--steps", fmt::to_string(options.steps.value_or(-1))},
          {"--epochs", fmt::to_string(options.epochs.value_or(-1))},
          {"--no-shuffle", fmt::to_string(!options.shuffle)},
          {"--lr", fmt::to_string(rate.peak)},
          {"the learning rate's schedule",
           fmt::format("{}/{}/{}/{}", static_cast<int>(rate.decay), rate.warmup_steps,
                       rate.decay_steps.value_or(-1), rate.least)},
          {"--weight-decay", fmt::to_string(numbers.weight_decay.value_or(-1))},
          {"--eps", fmt::to_string(numbers.epsilon)},
          {"--betas", fmt::format("{},{}", numbers.betas[0], numbers.betas[1])},
          {"--eval-data", fmt::to_string(options.eval_paths)},
          {"--eval-every", fmt::to_string(options.eval_every.value_or(0))},
          {"--save", options.save_file},
          {"--trace", options.trace_file},
          {"--checkpoint", checkpoints.folder},
          {"--checkpoint-every", fmt::to_string(checkpoints.every.value_or(0))},
          {"--resume", fmt::to_string(checkpoints.resume)}};
}

// The held-out data, with what evaluates it.
class Validation {
 public:
  Validation(Session& session, const TrainOptions& options)
      : evaluator_(session),
        data_(evaluator_.Open(DataFiles{options.eval_paths, options.data.options})) {
    RequireAgreement(session.ranks(), {{"the rows of --eval-data", fmt::to_string(data_.rows())}});
    const int64_t left_out = data_.rows() - evaluator_.RowsCounted(data_.rows());
    if (left_out == data_.rows()) {
      throw SharedError(2, fmt::format("{}: its {} rows do not fill a batch, and the model ties a "
                                       "batch's rows together; add rows, or lower --batch",
                                       options.eval_paths[0], left_out));
    }
    if (left_out > 0) {
      session.ranks().Warn(fmt::format(
          "validation leaves out the last {} of {} rows, as the model ties a batch's rows together",
          left_out, data_.rows()));
    }
  }

  Evaluation Run() { return evaluator_.Run(data_); }

 private:
  Evaluator evaluator_;
  Dataset data_;
};

bool IsDue(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

TrainResult Train(const Ranks& ranks, const RunOptions& run, const TrainOptions& options,
                  const std::function<void(const TrainProgress&)>& on_step) {
  ranks.Together([&] { RequirePositive("eval_every", options.eval_every); });
  RunOptions start = WithShapesOf(options.data, ranks, run);
  start.defer_weights = options.checkpoints.resume;
  Session session(ranks, start, {});
  const Job& job = session.job();
  const Dataset data = OpenData(options.data, session);
  RequireAgreement(ranks, FactsOf(options, data.rows()));
  std::optional<Checkpoints> checkpoints;
  if (!options.checkpoints.folder.empty())
    checkpoints.emplace(session, options.checkpoints, DataOrder{data.rows(), options.shuffle});
  const std::optional<Trainer::State> restored =
      checkpoints ? checkpoints->Restore() : std::nullopt;
  if (start.defer_weights && !restored) session.LoadWeights(start);
  const int64_t first_step = restored ? restored->steps : 0;

  std::optional<BatchOrder> order;
  std::optional<MetricsFile> metrics;
  const bool traces = !options.trace_file.empty();
  ranks.Together([&] {
    order.emplace(data.rows(), job.batch, session.seed(), options.shuffle);
    if (ranks.is_first() && !options.save_file.empty())
      RequireSavable(job, options.save_file, options.save_dtype);
    if (traces && TotalSteps(options, *order) <= first_step)
      throw InputError("--trace shows the last step, so take at least one");
    if (ranks.is_first() && traces) RequireWritable(options.trace_file);
    if (ranks.is_first() && !options.metrics_file.empty())
      metrics.emplace(options.metrics_file, first_step);
  });
  std::optional<Validation> validation;
  if (!options.eval_paths.empty()) validation.emplace(session, options);
  ranks.Say(session.summary());
  ranks.Say(fmt::format("Training on {} rows; each rank: {}", data.rows(),
                        session.backend().Description()));
  ranks.Say(session.executor().recording_notice());
  if (order->leftover_rows() > 0) {
    ranks.Say(fmt::format("Each epoch leaves out {} row{}, too few for a batch of {}",
                          order->leftover_rows(), order->leftover_rows() == 1 ? "" : "s",
                          job.batch));
  }

  const int64_t total = TotalSteps(options, *order);
  TrainResult result{.predicted_step_seconds = session.planned().prediction.step_seconds};
  // A bad row, or too little memory, then ends the run before it has anything to lose.
  if (validation) {
    result.evaluation = validation->Run();
    ranks.Say(fmt::format("Validation loss before step {}: {:.4f}", first_step + 1,
                          result.evaluation->loss));
  }
  Trainer trainer(session, options.hyperparameters, total);
  if (restored) trainer.set_state(*restored);
  for (int64_t step = first_step; step < total && !result.stopped; ++step) {
    if (traces && step + 1 == total) session.executor().SetTimed(true);
    const StepReport report =
        trainer.Step(data, order->RowsOfStep(step),
                     step + 1 < total ? order->RowsOfStep(step + 1) : std::vector<int64_t>());
    result.loss = report.loss;
    result.seconds += report.seconds;
    result.step_seconds +=
        (report.seconds - result.step_seconds) / std::max<int64_t>(result.steps_taken++, 1);
    std::optional<Evaluation> evaluation;
    if (validation && (report.step == total || IsDue(options.eval_every, report.step)))
      result.evaluation = evaluation = validation->Run();
    if (metrics) metrics->Add(report, evaluation);
    if (ranks.is_first() && on_step)
      on_step({report, total, job.batch, job.batch * job.step.TokensInRow(), evaluation});
    result.stopped = step + 1 < total && ranks.Largest(options.should_stop() ? 1 : 0) > 0;
    if (checkpoints && IsDue(options.checkpoints.every, report.step))
      checkpoints->Save(trainer.state());
  }
  result.steps = trainer.state().steps;
  if (checkpoints) checkpoints->Save(trainer.state());
  if (!options.save_file.empty()) SaveWeights(session, options.save_file, options.save_dtype);
  if (traces && result.stopped) ranks.Warn("--trace shows the last step, which was not reached");
  if (traces && !result.stopped) WriteMeasuredTrace(session, options.trace_file);
  return result;
}

}  // namespace partita
