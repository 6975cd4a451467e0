#pragma once

#include <cstdint>
#include <vector>

#include "api/eager/function.h"

namespace partita::eager {

std::vector<TensorType> TypesOf(const std::vector<Tensor>& tensors);

// The function's graph. Its parameters are the inputs, with the ids 0, 1 and so on.
Graph Trace(const Function& function, const std::vector<TensorType>& inputs);

Array RandomKeyOf(int64_t seed);

}  // namespace partita::eager
