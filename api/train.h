#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/checkpoints.h"
#include "api/data.h"
#include "api/evaluate.h"
#include "api/session.h"
#include "api/trainer.h"

namespace partita {

struct TrainOptions {
  DataFiles data;
  // Training ends at the first of these; without either, after one epoch.
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  bool shuffle = true;
  Hyperparameters hyperparameters;
  // Held-out files, read as `data` is. They are evaluated before the first step, after the last,
  // and every so many.
  std::vector<std::string> eval_paths;
  std::optional<int64_t> eval_every;
  std::string metrics_file;
  std::string tensorboard_folder;
  std::string trace_file;  // Of the last step.
  std::string save_file;
  DType save_dtype = DType::kFloat32;
  bool merge = false;  // Saves the model with its adapters added in, and not the adapters alone.
  // The last weights are saved even if their loss is not finite. It is for those who read a
  // gradient off one step at a huge rate, as the check of an export does.
  bool saves_unsound = false;
  CheckpointOptions checkpoints;
  // Asked after each step. If any rank's says so, the run saves and ends there.
  std::function<bool()> should_stop = [] { return false; };
  // Called on every rank once the run is ready for its first step.
  std::function<void()> on_start;
  // On resuming, a checkpoint's settings replace those options that are at their defaults, but not
  // the ones named here, such as "clip".
  std::set<std::string> given;
};

struct TrainProgress {
  StepReport report;
  int64_t total_steps = 0;
  int64_t rows = 0;                      // In a step.
  int64_t tokens = 0;                    // In this step, without padding; 0 if it reads no tokens.
  std::optional<Evaluation> evaluation;  // After this step, if one was due.
};

struct TrainResult {
  int64_t steps = 0;        // Since the run's very start.
  int64_t steps_taken = 0;  // Those of them that this call took.
  bool stopped = false;     // By `should_stop`, with steps left.
  double loss = 0;          // Of the last step.
  double seconds = 0;
  double step_seconds = 0;  // The mean, without the first step.
  double predicted_step_seconds = 0;
  std::optional<Evaluation> evaluation;  // The latest.
};

// Plans, trains and saves. `on_step` is called on the first rank, which also has the whole result.
// A run that fails after its first step keeps its last whole step, and the error says where.
TrainResult Train(const Ranks& ranks, const RunOptions& run, const TrainOptions& options,
                  const std::function<void(const TrainProgress&)>& on_step = {});

}  // namespace partita
