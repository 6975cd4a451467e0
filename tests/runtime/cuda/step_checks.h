#pragma once

#include <cstdint>
#include <string>

#include "runtime/backend.h"
#include "runtime/comm/world.h"

namespace partita {

// What the last rank does besides: it stores a tensor, or exchanges messages with the first.
enum class StepExtra : uint8_t { kNothing, kStore, kMessage };

inline constexpr int kCheckedSteps = 5;

// Takes steps of a small program, one of them timed, each with settings and data of its own that
// are fed during the step before. Checks their totals, and returns the recording notice.
std::string CheckSteps(Backend& backend, World& world, StepExtra extra = StepExtra::kNothing);

}  // namespace partita
