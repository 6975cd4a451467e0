#pragma once

#include <map>
#include <string>
#include <vector>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {

// In alphabetical order.
std::vector<std::string> SupportedOnnxOps();

// Throws InputError, listing every operator of `model` that cannot be lowered.
void RequireSupportedOps(const OnnxModel& model);

// Adds the nodes of `graph` to the builder, and gives its outputs. `leaves` holds the inputs and
// any initializers that are not to be constants. Throws InputError, naming the node.
Values LowerGraph(const OnnxGraph& graph, const std::map<std::string, Value>& leaves,
                  LoweringState& state);

}  // namespace partita::frontend
