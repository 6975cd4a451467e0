#pragma once

#include "runtime/cpu/kernels.h"

namespace partita::cpu {

PrepareFunction PrepareRouteTokens, PrepareGatherSum;

}  // namespace partita::cpu
