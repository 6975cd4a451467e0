#pragma once

#include <vector>

#include "api/check.h"
#include "api/check/check_recording.h"

namespace partita {

// One entry for each tensor that both steps recorded: values in forward order, then gradients in
// the order in which the backward pass completes them.
std::vector<Difference> Compare(const Recording& truth, const Recording& tried,
                                const Tolerances& tolerances);

}  // namespace partita
