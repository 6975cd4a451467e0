#pragma once

#include <string>

#include "ops_info/step/step_graph.h"
#include "program/program.h"

namespace partita {

// The segments, a line for each step, then the schedule and the buffers.
std::string ToString(const Program& program, const StepGraph& step);

}  // namespace partita
