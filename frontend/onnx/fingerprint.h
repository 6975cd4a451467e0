#pragma once

#include <string>

#include "frontend/onnx/onnx_model.h"

namespace partita::frontend {

// A hash of the operators, their wiring and the shapes of the tensors, but of no tensor's values.
std::string FingerprintOf(const OnnxModel& model);

}  // namespace partita::frontend
