#pragma once

#include <string>

#include "frontend/model.h"

namespace partita {

// A folder or a ".json" file is a Hugging Face model; any other file is ONNX, in its text syntax
// if the name ends in ".onnxtxt".
Model LoadModel(const std::string& path, const ModelOptions& options);

// Whether it has the inputs that ModelOptions::documents asks for. Only decoders follow that.
bool TakesDocuments(const Graph& graph);

}  // namespace partita
