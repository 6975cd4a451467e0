#pragma once

#include <string>
#include <vector>

#include "frontend/hf/families.h"
#include "frontend/model.h"

namespace partita::hf {

// Whether the weights hold both the embedding and a head that differs from it. They are those that
// ModelOptions::weights names, or else the folder's.
bool StoresApart(const std::string& config_path, const std::string& weights,
                 const std::vector<std::string>& table_names,
                 const std::vector<std::string>& head_names);

// Sets `model.weights` if there are weights beside a config.json, and warns of any that go unused.
// Weights that cannot be read fail only when they are asked for, as planning needs none.
void AttachFolderWeights(const std::string& config_path, const TensorNames& names, Model& model);

}  // namespace partita::hf
