#include "api/bench.h"

#include "api/calibration/calibrate.h"
#include "api/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/profile.h"

namespace partita {
namespace {

std::string ToText(const Benchmark& result) {
  return fmt::format(
      "          measured  predicted\n"
      "step    {:>10} {:>10}\n"
      "memory  {:>10} {:>10}\n"
      "{} {}/s, {:.4g} GFLOP/s in matrix products\n",
      FormatSeconds(result.step_seconds), FormatSeconds(result.predicted_step_seconds),
      FormatByteSize(result.peak_bytes), FormatByteSize(result.predicted_peak_bytes),
      WithCommas(std::max(result.tokens, result.rows) / result.step_seconds),
      result.tokens > 0 ? "tokens" : "rows", result.product_flops / result.step_seconds / 1e9);
}

}  // namespace

int RunBench(const Ranks& ranks, const CommandOptions& options) {
  ProgressLine line;
  const Benchmark result = Bench(ranks, options.run, options.bench,
                                 [&](const TrainProgress& progress) { line.ShowStep(progress); });
  Json json = {{"step_seconds", result.step_seconds},
               {"predicted_step_seconds", result.predicted_step_seconds},
               {"peak_bytes", result.peak_bytes},
               {"predicted_peak_bytes", result.predicted_peak_bytes},
               {"rows_per_second", result.rows / result.step_seconds},
               {"first_step_seconds", result.first_step_seconds}};
  if (result.profile) json["profile"] = ProfileJson(*result.profile);
  PrintResult(ranks, options.json, json,
              ToText(result) + (result.profile ? ProfileText(*result.profile) : ""));
  ranks.Say(CalibrationAdvice(result.step_seconds, result.predicted_step_seconds));
  return 0;
}

}  // namespace partita
