#pragma once

#include <map>
#include <set>
#include <string>

#include "frontend/model.h"
#include "frontend/same_values.h"
#include "io/safetensors.h"

namespace partita {

// Where a model's parameters lie among the tensors of its files.
struct LocatedWeights {
  WeightReader reader;         // It widens what is quantised.
  std::set<std::string> used;  // The tensors that it reads.
  // By parameter: the tensor of one that is stored as it is, and the index of any form.
  std::map<std::string, std::string> tensors;
  std::map<std::string, size_t> forms;
  std::map<std::string, LazyTensor> in_pieces;  // The tensors of which parameters take rows.
};

// `arrays` are those of the file at `path`. Its config, which need not exist, is read only if they
// are quantised. Throws InputError, naming the tensor, if one is missing, misshapen or no float.
LocatedWeights LocateWeights(const Model& model, const StoredArrays& arrays,
                             const std::string& path, const std::string& config_path);

// Only one of the tensors that the model ties is read. Throws InputError if another differs.
void RequireTiesHold(const Model& model, const StoredArrays& arrays, const LocatedWeights& weights);

}  // namespace partita
