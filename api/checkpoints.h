#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/session.h"
#include "api/trainer.h"
#include "runtime/data/batch_order.h"

namespace partita {

struct CheckpointOptions {
  std::string folder;            // Every rank must see it. If empty, there are no checkpoints.
  std::optional<int64_t> every;  // Steps. There is also one at the end.
  int keep = 2;
  bool resume = false;
};

// What decides the order of the rows, besides the seed.
struct DataOrder {
  int64_t rows = 0;
  bool shuffle = true;
};

// A run's settings by their names, each with its values as text.
using SettingValues = std::map<std::string, std::vector<std::string>>;

// What a checkpoint says of how its run is to go on.
struct ResumedSettings {
  SettingValues values;
  std::optional<bool> has_own_head;  // The starting weights decided that.
  bool is_of_first_release = false;
};

// Those of the newest checkpoint, if the options resume from one. It changes no file. All ranks
// must call it.
ResumedSettings SettingsToResume(const Ranks& ranks, const CheckpointOptions& options);

// Saves and restores all of a run's state. The session must outlive it, and all ranks must make the
// same calls. Errors come as SharedError.
class Checkpoints {
 public:
  // Takes the folder for this job. One that holds checkpoints is refused, unless the job resumes.
  // Each checkpoint keeps `settings`.
  Checkpoints(Session& session, CheckpointOptions options, DataOrder order,
              const SettingValues& settings = {});
  ~Checkpoints();

  // Puts the newest sound checkpoint's weights, optimizer state and seed into the session, and
  // returns how far its run had come. Returns nothing if there is no checkpoint.
  std::optional<Trainer::State> Restore();
  // How far the restored run had read. Without one, the start.
  const DataPlace& restored_place() const;

  // Does nothing if this step is saved already.
  void Save(const Trainer::State& state);
  // The same, but it removes no older checkpoint.
  void Add(const Trainer::State& state);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace partita
