#pragma once

#include "ops_info/call.h"

namespace partita {

// Whether a kernel must allow this output to be the very buffer of this input. It extends
// OpInfo::MayOverwrite to the fused operators, whose attributes decide what each operand is.
bool MayShareBuffer(const Call& call, int input, int output);

}  // namespace partita
