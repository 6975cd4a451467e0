#pragma once

#include "ops_info/call.h"
#include "runtime/cuda/generated/source.h"

namespace partita::cuda {

// The kernel between the two products of a call of Experts or ExpertsGrad. Its operands are listed
// in arguments.h.
GeneratedSource GenerateActivation(const Call& call);

}  // namespace partita::cuda
