#pragma once

#include <string>

#include "frontend/model.h"

namespace partita {

// Reads an ONNX model, without its weights, and lowers it to primitive operators. Throws
// InputError, naming the file and, where there is one, the node.
Model LoadOnnx(const std::string& path, const ModelOptions& options);

}  // namespace partita
