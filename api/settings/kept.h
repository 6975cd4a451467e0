#pragma once

// The settings that a checkpoint keeps, and that a resumed run takes from it.

#include <string>
#include <vector>

#include "api/train.h"

namespace partita {

SettingValues KeptSettings(const RunOptions& run, const TrainOptions& train);

// Gives the options a checkpoint's settings, where they were not given others, and returns what to
// tell the user. Throws InputError for a setting that it cannot read.
std::vector<std::string> AdoptSettings(const SettingValues& kept, RunOptions& run,
                                       TrainOptions& train);

}  // namespace partita
