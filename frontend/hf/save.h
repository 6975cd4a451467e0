#pragma once

// Writing a folder that transformers' from_pretrained opens.

#include <functional>
#include <string>

#include "graph/dtype.h"

namespace partita {

// Makes the folder if need be. Throws InputError if files cannot be written there.
void PrepareHuggingFaceFolder(const std::string& folder);

// `write_weights` writes safetensors of `dtype` to the path that it is given. Beside them go the
// config of `model`, a config.json or its folder, and its tokenizer's and generator's files. Shards
// of earlier weights are removed.
void SaveHuggingFaceFolder(const std::string& model, const std::string& folder, DType dtype,
                           const std::function<void(const std::string&)>& write_weights);

}  // namespace partita
