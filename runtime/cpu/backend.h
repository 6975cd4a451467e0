#pragma once

#include <memory>

#include "runtime/backend.h"

namespace partita {

// The fast CPU kernels, on exactly `threads` threads; runtime/cpu/threads.h gives a default.
// They compute f16 and bf16 in f32. Only matrix products and convolutions give results that
// depend on the thread count. Throws InputError unless there are 1 to 4,096 threads.
std::unique_ptr<Backend> MakeCpuBackend(int threads);

}  // namespace partita
