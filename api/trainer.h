#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "api/data.h"
#include "api/session.h"
#include "api/state_backup.h"
#include "runtime/learning_rate.h"
#include "runtime/loss_scale.h"

namespace partita {

// The optimizer's numbers, which are PyTorch's.
struct Hyperparameters {
  LearningRate learning_rate;
  std::optional<double> weight_decay;  // By default the optimizer's own.
  double epsilon = 1e-8;
  std::array<double, 2> betas = {0.9, 0.999};
};

// Whether the session was given the weights of a Hugging Face model. Its default rate is then
// lower.
bool IsFineTuning(const Session& session);
// Fills in the rate, if none is given.
Hyperparameters WithDefaultRate(Hyperparameters hyperparameters, const Session& session);

struct StepReport {
  int64_t step = 0;          // From 1.
  double loss = 0;           // Before the step's update.
  double gradient_norm = 0;  // Before clipping.
  double learning_rate = 0;
  double seconds = 0;
  // What a stored raw gradient is to be multiplied by to give that of the mean loss.
  double gradient_factor = 1;
  int retries = 0;  // How often its float16 gradients overflowed, and it began again.
  std::optional<RoutingReport> routing;
};

// A loss or a gradient that is not finite.
class NotFiniteError : public SharedError {
 public:
  explicit NotFiniteError(const std::string& message) : SharedError(1, message) {}
};

// Takes training steps. The session must outlive it, and all ranks must make the same calls.
class Trainer {
 public:
  // How far a run has come, besides what its session holds.
  struct State {
    int64_t steps = 0;
    int64_t updates = 0;
    LossScale loss_scale;
  };

  // `total_steps` is what the learning rate's schedule counts on.
  Trainer(Session& session, Hyperparameters hyperparameters, int64_t total_steps);

  // Throws NotFiniteError, and the step then does not count. `next_rows`, if given, are those that
  // the next step is likely to take of the same data.
  StepReport Step(const Dataset& data, std::span<const int64_t> rows,
                  std::span<const int64_t> next_rows = {});
  // On the caller's own batch, which every rank gives whole: an array for each input, and `labels`.
  StepReport Step(const Arrays& batch);

  // The loss that the next step would report on these rows. It takes a step's time, and changes
  // nothing.
  double Rehearse(const Dataset& data, std::span<const int64_t> rows);

  // With the rate that it uses, if none was given.
  const Hyperparameters& hyperparameters() const { return hyperparameters_; }
  const State& state() const { return state_; }
  void set_state(const State& state) { state_ = state; }

 private:
  Executor::Settings SettingsOfNextStep() const;

  Session& session_;
  const Hyperparameters hyperparameters_;
  const int64_t total_steps_;
  State state_;
  StateBackup backup_;
};

// All ranks must call it. `what` is such as "loss". It names a row that is at fault, if it
// finds one.
std::string NotFiniteMessage(const Ranks& ranks, int64_t step, const char* what,
                             const Dataset& data, std::span<const int64_t> rows);

}  // namespace partita
