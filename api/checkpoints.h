#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "api/session.h"
#include "api/trainer.h"

namespace partita {

struct CheckpointOptions {
  std::string folder;            // Every rank must see it. If empty, there are no checkpoints.
  std::optional<int64_t> every;  // Steps. There is also one at the end.
  int keep = 2;
  bool resume = false;
};

// What decides the order of the rows, besides the seed, the batch and the step.
struct DataOrder {
  int64_t rows = 0;
  bool shuffle = true;
};

// Saves and restores all of a run's state. The session must outlive it, and all ranks must make the
// same calls. Errors come as SharedError.
class Checkpoints {
 public:
  // Takes the folder for this job. One that holds checkpoints is refused, unless the job resumes.
  Checkpoints(Session& session, CheckpointOptions options, DataOrder order);
  ~Checkpoints();

  // Puts the newest sound checkpoint's weights, optimizer state and seed into the session, and
  // returns how far its run had come. Returns nothing if there is no checkpoint.
  std::optional<Trainer::State> Restore();
  // Does nothing if this step is saved already.
  void Save(const Trainer::State& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace partita
