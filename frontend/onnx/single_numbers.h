#pragma once

#include <map>
#include <string>

#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

// The initializers of one element that are used as a layer's weight or offset, each with that use.
// Other single numbers are epsilons, scales, exponents and the like.
std::map<std::string, std::string> FindSingleParameters(const OnnxGraph& graph);

}  // namespace partita::frontend
