#include "api/train.h"

#include <set>

#include "api/calibration/calibrate.h"
#include "api/text.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "cli/stop_signals.h"

namespace partita {
namespace {

struct TrainFlags {
  RunOptions run;
  TrainOptions train;
  bool json = false;
};

void AddOptimizerFlags(CLI::App& command, Hyperparameters& numbers) {
  LearningRate& rate = numbers.learning_rate;
  command.option_defaults()->group("Optimizer");
  command
      .add_option(
          "--lr", rate.peak,
          "The learning rate; by default 0.001, or 2e-5 from a Hugging Face model's weights")
      ->check(Between(0, kHuge));
  command
      .add_option("--weight-decay", numbers.weight_decay,
                  "0.01 by default for adamw, and 0 for sgd")
      ->check(Between(0, kHuge));
  command.add_option("--eps", numbers.epsilon, "For adamw; 1e-8 by default")
      ->check(Between(0, kHuge));
  command.add_option("--betas", numbers.betas, "For adamw; 0.9,0.999 by default")
      ->delimiter(',')
      ->check(Between(0, 0.99999999));
  using Decay = LearningRate::Decay;
  AddChoice(
      command, "--lr-schedule", rate.decay,
      std::map<std::string, Decay>{
          {"constant", Decay::kConstant}, {"linear", Decay::kLinear}, {"cosine", Decay::kCosine}},
      "After the warm-up; constant by default");
  command.add_option("--warmup", rate.warmup_steps, "Steps over which the rate rises")
      ->check(Between(0, kHuge));
  command
      .add_option("--decay-steps", rate.decay_steps,
                  "The step by which the rate has fallen; the last by default")
      ->check(Between(1, kHuge));
  command.add_option("--min-lr", rate.least, "What it falls to")->check(Between(0, kHuge));
  command.option_defaults()->group("OPTIONS");
}

void AddCheckpointFlags(CLI::App& command, CheckpointOptions& checkpoints) {
  command.option_defaults()->group("Checkpoints");
  CLI::Option* folder =
      command.add_option("--checkpoint", checkpoints.folder,
                         "A folder, which all ranks share, for the run's full state");
  command
      .add_option("--checkpoint-every", checkpoints.every,
                  "Steps between checkpoints; there is always one at the end")
      ->check(Between(1, kHuge))
      ->needs(folder);
  command.add_option("--checkpoint-keep", checkpoints.keep, "How many to keep; 2 by default")
      ->check(Between(1, 1e9))
      ->needs(folder);
  command
      .add_flag(
          "--resume", checkpoints.resume,
          "Go on from the newest checkpoint, with its settings, or start afresh if there is none")
      ->needs(folder);
  command.option_defaults()->group("OPTIONS");
}

// Without their dashes.
std::set<std::string> FlagsGiven(const CLI::App& command) {
  std::set<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() > 0) names.insert(option->get_lnames().begin(), option->get_lnames().end());
  }
  return names;
}

std::string Describe(const TrainResult& result) {
  if (result.steps_taken == 0) return "Took no step.\n";
  return fmt::format(
      "Trained {} steps in {}, to a loss of {:.4f}. A step took {}; predicted: {}.\n{}",
      result.steps_taken, FormatSeconds(result.seconds), result.loss,
      FormatSeconds(result.step_seconds), FormatSeconds(result.predicted_step_seconds),
      result.stopped ? fmt::format("A signal stopped the run after step {}.\n", result.steps) : "");
}

}  // namespace

Action SetUpTrain(CLI::App& command) {
  auto flags = std::make_shared<TrainFlags>();
  TrainOptions& train = flags->train;
  AddRunFlags(command, flags->run);
  AddDataFlags(command, train.data, flags->run);
  AddOptimizerFlags(command, train.hyperparameters);
  AddCheckpointFlags(command, train.checkpoints);
  command.add_option("--steps", train.steps, "Stop after this many steps")
      ->check(Between(0, kHuge));
  command.add_option("--epochs", train.epochs, "Stop after this many epochs; 1 without --steps")
      ->check(Between(0, 1e6));
  command.add_flag("--shuffle,!--no-shuffle", train.shuffle,
                   "Shuffle the rows, as by default, or read them in order");
  CLI::Option* held_out =
      command.add_option("--eval-data", train.eval_paths,
                         "Held-out files, evaluated before the first step and after the last");
  command.add_option("--eval-every", train.eval_every, "Also evaluate them every so many steps")
      ->check(Between(1, kHuge))
      ->needs(held_out);
  command.add_option("--metrics", train.metrics_file,
                     "Write a line of JSON for each step to this file");
  command.add_option(
      "--save", train.save_file,
      "Write the final weights to this .safetensors or .onnx file, or Hugging Face folder");
  AddChoice(command, "--save-dtype", train.save_dtype,
            std::map<std::string, DType>{
                {"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}},
            "fp32 by default");
  command.add_flag("--save-unsound", train.saves_unsound)->group("");  // Hidden.
  AddTraceFlag(command, train.trace_file, "the last step");
  AddJsonFlag(command, flags->json);
  command.footer(
      "Example: mpirun -np 4 partita train model.onnx --data train.safetensors --batch 64 --epochs "
      "3 --save weights.safetensors");
  return [flags, &command](const Ranks& ranks) {
    flags->train.given = FlagsGiven(command);
    StopOnSignals(ranks, flags->train);
    ProgressLine line;
    const TrainResult result =
        Train(ranks, flags->run, flags->train,
              [&](const TrainProgress& progress) { line.ShowStep(progress); });
    PrintResult(
        ranks, flags->json,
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
  };
}

}  // namespace partita
