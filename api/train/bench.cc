#include "api/bench.h"

#include <algorithm>

#include "api/data.h"
#include "api/plan/option_checks.h"
#include "api/session/agreement.h"
#include "api/session/base_weights.h"
#include "api/session/run_files.h"
#include "api/session/trace.h"
#include "cost_model/fit/median.h"
#include "frontend/assumed_starts.h"
#include "io/file.h"
#include "planner/explain/summary.h"

namespace partita {

Benchmark Bench(const Ranks& ranks, RunOptions run, const BenchOptions& options,
                const std::function<void(const TrainProgress&)>& on_step) {
  const double start = SteadySeconds();
  run.weights = kRandomSource;
  run.job.load = WithAssumedStarts(run.job.load);
  const bool traces = !options.trace_file.empty();
  ranks.Together([&] { RequirePositive("steps", options.steps); });
  RequireAgreement(ranks, AgreedSettings(Command::kBench, {.run = run, .bench = options}));
  Session session(ranks, WithoutDump(run), {});
  RunFiles files(session, run);
  files.Writes("`trace`", options.trace_file);
  files.RequireApart();
  ranks.Together([&] {
    if (traces && ranks.is_first()) RequireWritable(options.trace_file);
    files.WriteDump();
  });
  ranks.Say(session.summary());
  ranks.Say(session.executor().recording_notice());
  const Job& job = session.job();
  const Prediction& prediction = session.planned().prediction;
  Benchmark result{.predicted_step_seconds = prediction.step_seconds,
                   .predicted_peak_bytes = ranks.is_first() ? prediction.PeakBytes() : 0,
                   .rows = job.batch,
                   .tokens = job.batch * job.step.TokensInRow(),
                   .product_flops = ProductFlops(job.step) * job.batch / job.step.batch};

  // A CPU's measured memory is its process's, which has both arenas.
  if (ranks.is_first() && !session.backend().FreeBytes())
    result.predicted_peak_bytes += prediction.HostBytes();

  const int64_t steps = options.steps;
  const int64_t total = 1 + steps * (options.profile ? 2 : 1) + (traces ? 1 : 0);
  // Drawing a batch of images would take the host longer than a GPU takes to train on it.
  const Dataset data = Dataset::Synthetic(DataFieldsOf(job), job.batch, run.seed);
  std::vector<int64_t> rows = Ascending(job.batch);
  constexpr double kGentleRate = 1e-5;  // Noise must not drive the weights to where they overflow.
  Trainer trainer(session, {.learning_rate = {kGentleRate}}, total);
  const auto take_step = [&] {
    const StepReport report = trainer.Step(data, rows, rows);
    if (ranks.is_first() && on_step) on_step({report, total, result.rows, result.tokens});
    return report.seconds;
  };
  take_step();
  result.first_step_seconds = SteadySeconds() - start;
  std::vector<double> seconds(steps);
  std::ranges::generate(seconds, take_step);
  result.step_seconds = Median(seconds);
  result.peak_bytes = ranks.Largest(session.backend().PeakBytes());

  if (options.profile) {
    session.executor().SetTimed(true);
    std::vector<std::vector<StepTiming>> timings(steps);
    for (std::vector<StepTiming>& of_step : timings) {
      take_step();
      of_step = session.executor().timings();
    }
    result.profile = MakeProfile(timings, session.cluster().DeviceOf(ranks.world().rank()));
  }
  if (traces) {
    session.executor().SetTimed(true);
    take_step();
    WriteMeasuredTrace(session, options.trace_file);
  }
  return result;
}

}  // namespace partita
