#pragma once

#include <string>

#include "frontend/model.h"

namespace partita {

// The Hugging Face model at `path`, by way of a graph that was traced from transformers' own code.
// It is a decoder like those that LoadHuggingFace builds, with the folder's own weights. Throws
// NeedsConversion if that graph is absent, stale or for other sequences.
Model LoadConverted(const std::string& path, const std::string& graph_path,
                    const ModelOptions& options);

}  // namespace partita
