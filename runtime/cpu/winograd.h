#pragma once

#include <memory>

#include "runtime/cpu/onednn.h"

namespace partita::cpu {

// Whether this is a plain 3x3 convolution in f32, large enough to gain by Winograd's algorithm.
bool SuitsWinograd(const Convolution& convolution);

// The thread count changes no bit of the result.
std::unique_ptr<Kernel> PrepareWinograd(const Convolution& convolution, int threads);

}  // namespace partita::cpu
