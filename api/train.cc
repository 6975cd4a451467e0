#include "api/train.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>

#include "api/data_fields.h"
#include "api/save.h"
#include "api/trace.h"
#include "io/file.h"
#include "runtime/data/batch_order.h"

namespace partita {
namespace {

// A line of JSON for each step.
class MetricsFile {
 public:
  void Open(const std::string& path) {
    path_ = path;
    file_.open(path);
    if (!file_) throw InputError("--metrics: cannot write {}: {}", path, std::strerror(errno));
  }

  void Add(const StepReport& report) {
    if (!file_.is_open()) return;
    file_ << fmt::format(R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "seconds": {}}})",
                         report.step, report.loss,
                         report.skipped ? "null" : fmt::format("{}", report.gradient_norm),
                         report.learning_rate, report.seconds)
          << std::endl;
    if (!file_) throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
  }

 private:
  std::string path_;
  std::ofstream file_;
};

int64_t TotalSteps(const TrainOptions& options, const BatchOrder& order) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t by_epochs = options.epochs.value_or(1) * order.steps_per_epoch();
  return std::min(options.steps.value_or(by_epochs), by_epochs);
}

}  // namespace

RunOptions WithShapesOf(const DataFiles& data, const Ranks& ranks, RunOptions options) {
  ranks.Together([&] { options.job.model.data_shapes = PeekDataShapes(data.paths); });
  return options;
}

Dataset OpenData(const DataFiles& data, const Session& session) {
  std::optional<Dataset> dataset;
  session.ranks().Together(
      [&] { dataset.emplace(data.paths, DataFieldsOf(session.job()), data.options); });
  return *dataset;
}

TrainResult Train(const Ranks& ranks, const RunOptions& run, const TrainOptions& options,
                  const std::function<void(const TrainProgress&)>& on_step) {
  Session session(ranks, WithShapesOf(options.data, ranks, run), {});
  const Job& job = session.job();
  const Dataset data = OpenData(options.data, session);
  std::optional<BatchOrder> order;
  MetricsFile metrics;
  const bool traces = !options.trace_file.empty();
  ranks.Together([&] {
    order.emplace(data.rows(), job.batch, run.seed, options.shuffle);
    if (ranks.is_first() && !options.save_file.empty())
      RequireSavable(job, options.save_file, options.save_dtype);
    if (traces && TotalSteps(options, *order) == 0)
      throw InputError("--trace shows the last step, so take at least one");
    if (ranks.is_first() && traces) RequireWritable(options.trace_file);
    if (ranks.is_first() && !options.metrics_file.empty()) metrics.Open(options.metrics_file);
  });
  ranks.Say(session.summary());
  ranks.Say(fmt::format("Training on {} rows; each rank: {}", data.rows(),
                        session.backend().Description()));
  ranks.Say(session.executor().recording_notice());
  if (order->leftover_rows() > 0) {
    ranks.Say(fmt::format("Each epoch leaves out {} row{}, too few for a batch of {}",
                          order->leftover_rows(), order->leftover_rows() == 1 ? "" : "s",
                          job.batch));
  }

  TrainResult result{.steps = TotalSteps(options, *order),
                     .predicted_step_seconds = session.planned().prediction.step_seconds};
  Trainer trainer(session, options.hyperparameters, result.steps);
  for (int64_t step = 0; step < result.steps; ++step) {
    if (traces && step + 1 == result.steps) session.executor().SetTimed(true);
    const StepReport report = trainer.Step(
        data, order->RowsOfStep(step),
        step + 1 < result.steps ? order->RowsOfStep(step + 1) : std::vector<int64_t>());
    result.loss = report.loss;
    result.seconds += report.seconds;
    result.step_seconds += (report.seconds - result.step_seconds) / std::max<int64_t>(step, 1);
    metrics.Add(report);
    if (ranks.is_first() && on_step)
      on_step({report, result.steps, job.batch, job.batch * job.step.TokensInRow()});
  }
  if (!options.save_file.empty()) SaveWeights(session, options.save_file, options.save_dtype);
  if (traces) WriteMeasuredTrace(session, options.trace_file);
  return result;
}

}  // namespace partita
