#include "program/gpu/freedoms.h"

#include "ops_info/op_info.h"

namespace partita {

void Grant(const Freedoms& freedoms, Call& call) {
  const KernelFamily family = InfoOf(call.op).Family();
  if (family == KernelFamily::kOther) return;
  if (freedoms.tf32) call.attributes.Set("tf32", 1);
  // The price of attention depends on a refusal too: see AttentionDescription::is_repeatable.
  if (freedoms.may_vary || family == KernelFamily::kAttention)
    call.attributes.Set("may_vary", freedoms.may_vary ? 1 : 0);
}

}  // namespace partita
