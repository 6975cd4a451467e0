#pragma once

// The scans and their gradients, a token at a time, as OpInfo::Evaluate.

#include <vector>

#include "graph/array.h"
#include "ops_info/scan_description.h"

namespace partita {

void EvaluateScan(const LinearAttentionDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs);
void EvaluateScan(const SelectiveScanDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs);
void EvaluateScan(const CausalConvDescription& sizes, const std::vector<Array>& inputs,
                  const std::vector<Array>& outputs);

}  // namespace partita
