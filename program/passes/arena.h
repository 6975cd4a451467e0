#pragma once

#include "program/program.h"

namespace partita {

inline constexpr int64_t kArenaAlignment = 256;

// Lets steps write over inputs that nothing reads again, and drops the copies that this makes
// needless.
void ReuseInputs(Program& program);

// Gives each buffer its offset and slots, and sets the arena's size and what fills it.
void LayOutArena(Program& program);

}  // namespace partita
