#pragma once

#include "api/train.h"

namespace partita {

// Has the signals that would end the process stop this run after its step instead, so that it
// saves. The ranks must outlive the run.
void StopOnSignals(const Ranks& ranks, TrainOptions& train);

}  // namespace partita
