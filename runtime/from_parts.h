#pragma once

#include <memory>

#include "runtime/backend.h"

namespace partita {

// Runs a fused operator as its parts (ops_info/fused/parts.h), with the back end's own kernels and
// with their temporaries in the workspace.
std::unique_ptr<Kernel> PrepareFromParts(Backend& backend, const Call& call);

}  // namespace partita
