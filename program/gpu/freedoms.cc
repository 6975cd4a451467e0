#include "program/gpu/freedoms.h"

namespace partita {

void Grant(const Freedoms& freedoms, Call& call) {
  const bool multiplies =
      call.op == "MatMul" || call.op.starts_with("Conv") || call.op.starts_with("Attention");
  if (freedoms.tf32 && multiplies) call.attributes.Set("tf32", 1);
  if (freedoms.may_vary && multiplies) call.attributes.Set("may_vary", 1);
}

}  // namespace partita
