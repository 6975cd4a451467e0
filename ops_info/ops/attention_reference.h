#pragma once

#include <vector>

#include "graph/array.h"
#include "ops_info/call.h"

namespace partita {

// OpInfo::Evaluate for Attention and for AttentionGrad. Both hold one query's scores at a time.
void EvaluateAttention(const Call& call, const std::vector<Array>& inputs,
                       const std::vector<Array>& outputs);
void EvaluateAttentionGrad(const Call& call, const std::vector<Array>& inputs,
                           const std::vector<Array>& outputs);

}  // namespace partita
