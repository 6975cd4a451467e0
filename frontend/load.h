#pragma once

#include <string>

#include "frontend/model.h"

namespace partita {

// A folder, a ".json" file or a folder's converted graph is a Hugging Face model; any other file is
// ONNX, in its text syntax if the name ends in ".onnxtxt". Throws InputError, and NeedsConversion
// for a folder that partita neither builds nor has a graph for.
Model LoadModel(const std::string& path, const ModelOptions& options);

// Whether it has the inputs that ModelOptions::documents asks for. Only decoders follow that.
bool TakesDocuments(const Graph& graph);

}  // namespace partita
