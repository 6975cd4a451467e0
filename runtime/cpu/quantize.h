#pragma once

#include "runtime/cpu/kernels.h"

namespace partita::cpu {

PrepareFunction PrepareQuantize, PrepareDequantize;

}  // namespace partita::cpu
