#pragma once

// The one table of a run's settings, as the ranks' agreement and checkpoints read it.

#include <string>

#include "api/session/agreement.h"
#include "api/train.h"

namespace partita {

// All that the ranks must agree on.
Facts AgreedSettings(RunOptions run, TrainOptions train);

// All that a checkpoint keeps.
SettingValues KeptSettings(RunOptions run, TrainOptions train);

// Gives the options a checkpoint's settings, where they were not given others, and says what it
// did. Throws InputError for a setting that it cannot read.
void AdoptSettings(const SettingValues& kept, const Ranks& ranks, RunOptions& run,
                   TrainOptions& train);

}  // namespace partita
