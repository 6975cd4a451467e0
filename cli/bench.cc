#include "api/bench.h"

#include "api/calibration/calibrate.h"
#include "api/text.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "cli/profile.h"

namespace partita {
namespace {

struct BenchFlags {
  RunOptions run;
  BenchOptions bench;
  bool json = false;
};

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

Action SetUpBench(CLI::App& command) {
  auto flags = std::make_shared<BenchFlags>();
  AddRunFlags(command, flags->run);
  command
      .add_option("--steps", flags->bench.steps,
                  "Steps to time, after one to warm up; 5 by default")
      ->check(Between(1, 1e6));
  command.add_flag("--profile", flags->bench.profile,
                   "Also show each kernel's share of the step and of its roofline");
  AddTraceFlag(command, flags->bench.trace_file, "one more step");
  AddJsonFlag(command, flags->json);
  command.footer("Example: mpirun -np 2 partita bench config.json --seq 128 --batch 8 --dropout 0");
  return [flags](const Ranks& ranks) {
    ProgressLine line;
    const Benchmark result = Bench(ranks, flags->run, flags->bench,
                                   [&](const TrainProgress& progress) { line.ShowStep(progress); });
    Json json = {{"step_seconds", result.step_seconds},
                 {"predicted_step_seconds", result.predicted_step_seconds},
                 {"peak_bytes", result.peak_bytes},
                 {"predicted_peak_bytes", result.predicted_peak_bytes},
                 {"rows_per_second", result.rows / result.step_seconds},
                 {"first_step_seconds", result.first_step_seconds}};
    if (result.profile) json["profile"] = ProfileJson(*result.profile);
    PrintResult(ranks, flags->json, json,
                ToText(result) + (result.profile ? ProfileText(*result.profile) : ""));
    ranks.Say(CalibrationAdvice(result.step_seconds, result.predicted_step_seconds));
    return 0;
  };
}

}  // namespace partita
