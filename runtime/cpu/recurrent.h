#pragma once

#include <cstdint>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/simd/floats.h"

namespace partita::cpu {

// Each pair has the file of its name.
PrepareFunction PrepareCausalConv, PrepareCausalConvGrad;
PrepareFunction PrepareLinearAttention, PrepareLinearAttentionGrad;
PrepareFunction PrepareSelectiveScan, PrepareSelectiveScanGrad;

// to = the sum of `count` arrays of `size` elements, which lie one after another, in their order.
// The first is overwritten.
void SumParts(float* parts, int64_t count, int64_t size, simd::Floats to, int threads);

}  // namespace partita::cpu
