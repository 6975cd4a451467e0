#pragma once

#include "frontend/model.h"

namespace partita {

// Applies options.freeze and then options.unfreeze, so the latter wins, to the graph's parameters
// and to `model.stored`. Throws InputError if a pattern matches nothing in `model.stored`. Running
// statistics, which the graph updates itself, never train.
void ApplyFreezing(const ModelOptions& options, Model& model);

}  // namespace partita
