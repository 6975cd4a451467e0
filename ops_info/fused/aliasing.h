#pragma once

#include <optional>
#include <vector>

#include "ops_info/call.h"

namespace partita {

// Whether a kernel must allow this output to be the very buffer of this input. It extends
// OpInfo::MayOverwrite to the fused operators, whose attributes decide what each operand is.
bool MayShareBuffer(const Call& call, int input, int output);

// For each output, the input whose buffer it must be: totals and updates work only in place.
std::vector<std::optional<int>> HomesOf(const Call& call);

}  // namespace partita
