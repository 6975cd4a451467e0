#pragma once

// A LayerNorm or an AddLayerNorm in bf16 as two calls, of which the second is a formula.

#include "ops_info/call.h"

namespace partita {

// NormStatistics(x[, addend]) -> ([x + addend, ]inverse deviation[, mean]), of each row. An RMSNorm
// has no mean.
Call NormStatisticsCall(const Call& norm);

// Fused(x or that sum, inverse deviation[, mean], scale[, bias]) -> the norm.
Call NormalizingCall(const Call& norm);

}  // namespace partita
