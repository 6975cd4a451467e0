#pragma once

#include <string>

#include "frontend/model.h"

namespace partita::hf {

// Sets `model.weights` if there are weights beside a config.json, and warns of any that go unused.
// Weights that cannot be read fail only when they are asked for, as planning needs none.
void AttachFolderWeights(const std::string& config_path, Model& model);

}  // namespace partita::hf
