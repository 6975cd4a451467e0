#include "api/bench.h"

#include <algorithm>

#include "api/data_fields.h"
#include "planner/summary.h"
#include "runtime/data/batch_order.h"

namespace partita {

Benchmark Bench(const Ranks& ranks, RunOptions run, int64_t steps,
                const std::function<void(const TrainProgress&)>& on_step) {
  run.weights = "random";
  Session session(ranks, run, {});
  ranks.Say(session.summary());
  const Job& job = session.job();
  const Prediction& prediction = session.planned().prediction;
  Benchmark result{.predicted_step_seconds = prediction.step_seconds,
                   .predicted_peak_bytes = ranks.is_first() ? prediction.PeakBytes() : 0,
                   .rows = job.batch,
                   .tokens = job.batch * job.step.TokensInRow(),
                   .product_flops = ProductFlops(job.step) * (job.batch / job.step.batch)};

  const int64_t total = steps + 1;
  const Dataset data = Dataset::Synthetic(DataFieldsOf(job), job.batch * total, run.seed);
  const BatchOrder order(data.rows(), job.batch, run.seed, /*shuffle=*/false);
  constexpr double kGentleRate = 1e-5;  // Noise must not drive the weights to where they overflow.
  Trainer trainer(session, {.learning_rate = {kGentleRate}}, total);
  std::vector<double> seconds;
  for (int64_t step = 0; step < total; ++step) {
    const StepReport report = trainer.Step(data, order.RowsOfStep(step));
    if (step > 0) seconds.push_back(report.seconds);
    if (ranks.is_first() && on_step) on_step({report, total, result.rows, result.tokens});
  }
  std::ranges::sort(seconds);
  result.step_seconds = (seconds[(steps - 1) / 2] + seconds[steps / 2]) / 2;
  result.peak_bytes = ranks.Largest(session.backend().PeakBytes());
  return result;
}

}  // namespace partita
