#pragma once

#include "runtime/cpu/kernels.h"

namespace partita::cpu {

PrepareFunction PrepareExpertLoad;

}  // namespace partita::cpu
