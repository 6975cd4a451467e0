#pragma once

#include "program/program.h"

namespace partita {

// Gives later micro-batches copies of their segments that lack the steps marked `once`, and the
// program its `refresh`. The arena must have been laid out.
void SeparateOnceSteps(Program& program);

}  // namespace partita
