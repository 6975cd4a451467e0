#pragma once

// Writing a folder that transformers' from_pretrained opens.

#include <string>

#include "graph/dtype.h"

namespace partita {

// Makes the folder if need be, and returns the path that its weights must have.
std::string PrepareHuggingFaceFolder(const std::string& folder);

// Puts the config of `model`, a config.json or its folder, into `folder`, with the tokenizer's and
// the generator's files that lie beside it. `dtype` is that of the saved weights.
void CopyHuggingFaceSettings(const std::string& model, const std::string& folder, DType dtype);

}  // namespace partita
