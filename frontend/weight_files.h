#pragma once

// Finding a model's parameters in safetensors files.

#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "io/safetensors.h"

namespace partita {

// The folder that a file lies in, which may be ".".
std::string FolderOf(const std::string& path);

// The file in which transformers would look for a folder's weights, if it is there.
std::optional<std::string> FindWeightsFile(const std::string& folder);

// The tensors of a safetensors file, or of all the files that a ".json" index names.
StoredArrays ReadWeightsFile(const std::string& path);

struct WantedWeight {
  std::vector<std::string> names;  // The parameter's own, then its aliases.
  Shape shape;
};

std::vector<WantedWeight> WantedWeights(const Model& model);

// Where each parameter lies, by its own name. Throws InputError, naming `path` and the tensor, if
// one is missing, misshapen or not of a float type.
StoredArrays LocateWeights(const std::vector<WantedWeight>& wanted, const StoredArrays& arrays,
                           const std::string& path);

WeightReader ReaderOf(StoredArrays located);

}  // namespace partita
