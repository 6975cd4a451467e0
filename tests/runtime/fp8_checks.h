#pragma once

#include "runtime/backend.h"

namespace partita {

// Holds the back end to the reference on matrices of several blocks, whose scales differ: their
// copies in FP8, and the products of those.
void ExpectFp8MatchesReference(Backend& backend);

}  // namespace partita
