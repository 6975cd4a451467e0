#pragma once

#include <string>

#include "frontend/model.h"

namespace partita::hf {

// For a config with no model.safetensors or index beside it. Throws InputError if there seem to be
// weights all the same, as the model would otherwise start at random.
void RefuseOtherWeights(const std::string& config_path, Model& model);

}  // namespace partita::hf
