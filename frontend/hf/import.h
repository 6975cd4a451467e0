#pragma once

#include <string>

#include "frontend/model.h"

namespace partita {

// Builds the causal language model that a config.json, or a folder with one, describes: from
// `input_ids` [batch, sequence] to logits, with parameters named and laid out as transformers
// saves them. No weight is allocated.
Model LoadHuggingFace(const std::string& path, const ModelOptions& options);

}  // namespace partita
