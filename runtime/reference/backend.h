#pragma once

#include <memory>

#include "runtime/backend.h"

namespace partita {

// Runs every call through the operator's reference evaluation, on one thread, in host memory. It
// is slow and its kernels allocate, but it serves float64, and is the truth for other back ends.
std::unique_ptr<Backend> MakeReferenceBackend();

}  // namespace partita
