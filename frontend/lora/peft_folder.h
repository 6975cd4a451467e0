#pragma once

// The folder in which PEFT keeps an adapter.

#include <string>
#include <vector>

#include "frontend/lora/adapters.h"
#include "frontend/weight_files.h"

namespace partita {

// Its config and its weights. `path` is the folder, or one of those two.
std::vector<std::string> FilesOfAdapter(const std::string& path);

// The adapters that it has for this model, without their `base`. It reads none of their values.
// Throws InputError if its settings are not followed, or its tensors do not fit them and the model.
Adapters ReadPeftFolder(const std::string& path, const Model& model,
                        std::vector<std::string>& warnings);

// Under PEFT's names.
std::vector<SavedTensor> AdaptersToSave(const Adapters& adapters, DType dtype,
                                        const WeightReader& weights);

// Into a folder that exists. No file is replaced until both are on disk. `base_path` is empty if no
// folder holds the base.
void WritePeftFolder(const std::string& folder, const Adapters& adapters,
                     const std::string& base_path, const std::vector<SavedTensor>& tensors);

}  // namespace partita
