#pragma once

#include <string>

#include "api/checkpoints.h"

namespace partita {

// All that it takes to write a checkpoint of a run, and where its user keeps its results.
struct RescuedRun {
  Session& session;
  Trainer::State state;
  DataOrder order;
  SettingValues settings;
  Checkpoints* checkpoints = nullptr;  // The run's own, if it has a folder.
  std::string checkpoint_folder;
  std::string save_path;
  bool merge = false;
};

// Keeps the state of a run that has failed: in its folder of checkpoints, or in a new one beside
// `save_path`, or failing that as weights alone there. It replaces and removes nothing. Returns a
// sentence that says where, or nothing if the run has neither path. All ranks must call it.
std::string Rescue(const RescuedRun& run);

}  // namespace partita
