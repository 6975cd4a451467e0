#pragma once

#include <optional>
#include <string>

#include "frontend/model.h"

namespace partita {

// The config of the Hugging Face model that a path names, whether or not it exists. Nothing unless
// the path is a folder, ends in ".json", or is the converted graph beside a config.
std::optional<std::string> HuggingFaceConfigOf(const std::string& path);

// Builds the causal language model that a config.json, or a folder with one, describes: from
// `input_ids` [batch, sequence] to logits, with parameters named and laid out as transformers
// saves them. No weight is allocated. Throws hf::NotBuiltIn where only a converted graph can do.
Model LoadHuggingFace(const std::string& path, const ModelOptions& options);

}  // namespace partita
