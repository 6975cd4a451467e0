#pragma once

#include "ops_info/call.h"

namespace partita {

// What lets a GPU's libraries go faster.
struct Freedoms {
  bool tf32 = false;      // float32 factors may be rounded to TF32.
  bool may_vary = false;  // The bits may differ from run to run, and from rank to rank.
};

// Gives them to a product, a convolution or attention, as flags of the same names.
void Grant(const Freedoms& freedoms, Call& call);

}  // namespace partita
