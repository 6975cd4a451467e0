#pragma once

#include "ops_info/call.h"

namespace partita {

// What lets a GPU's libraries go faster.
struct Freedoms {
  bool tf32 = false;      // float32 factors may be rounded to TF32.
  bool may_vary = false;  // The bits may differ from run to run, and from rank to rank.
  bool any_mask = false;  // Dropout may take the library's own mask, which depends on the plan.
};

// Gives a product, a convolution or attention those that concern it, as flags of the same names.
void Grant(const Freedoms& freedoms, Call& call);

}  // namespace partita
