#include "api/train.h"

#include "api/calibration/calibrate.h"
#include "api/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/stop_signals.h"

namespace partita {
namespace {

std::string Describe(const TrainResult& result) {
  if (result.steps_taken == 0) return "Took no step.\n";
  return fmt::format(
      "Trained {} steps in {}, to a loss of {:.4f}. A step took {}; predicted: {}.\n{}",
      result.steps_taken, FormatSeconds(result.seconds), result.loss,
      FormatSeconds(result.step_seconds), FormatSeconds(result.predicted_step_seconds),
      result.stopped ? fmt::format("A signal stopped the run after step {}.\n", result.steps) : "");
}

}  // namespace

int RunTrain(const Ranks& ranks, const CommandOptions& options) {
  TrainOptions train = options.train;
  StopOnSignals(ranks, train);
  ProgressLine line;
  const TrainResult result = Train(ranks, options.run, train,
                                   [&](const TrainProgress& progress) { line.ShowStep(progress); });
  PrintResult(ranks, options.json,
              {{"steps", result.steps},
               {"steps_taken", result.steps_taken},
               {"stopped", result.stopped},
               {"loss", result.steps_taken > 0 ? Json(result.loss) : Json()},
               {"seconds", result.seconds},
               {"step_seconds", result.step_seconds},
               {"predicted_step_seconds", result.predicted_step_seconds},
               {"eval_loss", result.evaluation ? Json(result.evaluation->loss) : Json()},
               {"eval_accuracy", result.evaluation && result.evaluation->accuracy
                                     ? Json(*result.evaluation->accuracy)
                                     : Json()}},
              Describe(result) +
                  (result.evaluation ? "Validation: " + Describe(*result.evaluation) + ".\n" : ""));
  // The first step also warms up.
  if (result.steps_taken > 1)
    ranks.Say(CalibrationAdvice(result.step_seconds, result.predicted_step_seconds));
  return 0;
}

}  // namespace partita
