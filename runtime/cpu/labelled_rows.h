#pragma once

#include "runtime/cpu/kernels.h"

namespace partita::cpu {

PrepareFunction PrepareLabelledRows;

}  // namespace partita::cpu
