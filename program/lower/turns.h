#pragma once

// A forward pass and another micro-batch's backward pass take turns: each runs until it would wait
// for an exchange of tokens, which then travels under the other's compute.

#include <vector>

#include "program/program.h"

namespace partita {

// Cuts segments into pieces, just before each wait for the first round of an exchange. All ranks of
// a stage have those waits, so they get the same pieces.
void CutAtExchanges(Program& program);

// The pieces of both passes in one order, in which each is spread evenly. The backward pass begins,
// so that it frees activations before the forward pass makes new ones.
std::vector<ScheduleEntry> InTurns(const std::vector<ScheduleEntry>& backward,
                                   const std::vector<ScheduleEntry>& forward);

}  // namespace partita
