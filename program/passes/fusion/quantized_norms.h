#pragma once

#include "program/passes/fusion/dataflow.h"

namespace partita::fusion {

// A norm that only products in FP8 read becomes its rows' statistics and a formula, which can then
// quantise. One kernel could not do both, as a norm needs whole rows and the copies square tiles.
void SplitQuantizedNorms(Dataflow& flow);

}  // namespace partita::fusion
