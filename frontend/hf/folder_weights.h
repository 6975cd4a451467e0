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

// Throws InputError for a quantisation that cannot be widened as it loads.
void RequireKnownQuantization(const Config& config);

// Whether the tensor is of a layer past the model's own, which predicts further tokens.
bool PredictsFurtherTokens(const Config& config, const std::string& tensor);

// Of one that lies in the model's folder, and that the job does not use.
void WarnOfAdapter(const std::string& config_path, const ModelOptions& options, Model& model);

// Sets `model.weights` if there are weights beside a config.json, and warns of any that go unused.
// A converted model keeps those for its saves instead.
// Weights that cannot be read fail only when they are asked for, as planning needs none.
void AttachFolderWeights(const std::string& config_path, const TensorNames& names, Model& model);

}  // namespace partita::hf
