#include "program/gpu/freedoms.h"

#include "ops_info/op_info.h"

namespace partita {

void Grant(const Freedoms& freedoms, Call& call) {
  if (InfoOf(call.op).Family() == KernelFamily::kOther) return;
  if (freedoms.tf32) call.attributes.Set("tf32", 1);
  if (freedoms.may_vary) call.attributes.Set("may_vary", 1);
}

}  // namespace partita
