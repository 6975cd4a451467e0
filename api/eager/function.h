#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "api/eager/tensor.h"
#include "ops_info/ops/functions.h"

namespace partita::eager {

// A computation in the graph builder's vocabulary, such as Conv or BatchNorm, on values that stand
// for tensors. GraphBuilder::Update gives one of its inputs a new value, once all else is done.
using Function = std::function<std::vector<Value>(const std::vector<Value>&)>;

// Runs the function's operators one by one, as Apply does, so an output may be a view of an input.
// `seed` decides dropout's masks.
std::vector<Tensor> Run(const Function& function, const std::vector<Tensor>& inputs,
                        const std::optional<Device>& device = {}, int64_t seed = 0);

}  // namespace partita::eager
