#pragma once

// Runs and differentiates small functions written with the graph builder.

#include <functional>
#include <vector>

#include "ops_info/builder.h"

namespace partita {

using Values = std::vector<Value>;
using Function = std::function<Value(const Values&)>;

// Dropout draws with seed 7 at step 3.
Array ResultOf(const Function& function, const std::vector<Array>& inputs);

// The gradients of the sum of `weights` times the result, by the operators' own rules. They are
// zeros for an input that no gradient reaches.
std::vector<Array> GradientsOf(const Function& function, const std::vector<Array>& inputs,
                               const Array& weights);

// Compares the gradient of each float64 input, but those in `skipped`, with central differences.
void ExpectGradientsMatchDifferences(const Function& function, const std::vector<Array>& inputs,
                                     const std::vector<int>& skipped = {});

}  // namespace partita
