#pragma once

#include <cstdint>
#include <string>

#include "frontend/model.h"

namespace partita {

// Draws float32 weights from `model.initializations`. An element depends on the seed, its
// parameter's name and its global index alone, so every sharding sees the same weights. The reader
// throws InputError for a parameter whose start is not known.
WeightReader RandomWeights(const Model& model, uint64_t seed);

// Reads the model's parameters from a safetensors file, an index of several, or a folder with
// either under transformers' names. Throws InputError now if one is missing or misshapen.
WeightReader SafetensorsWeights(const std::string& path, const Model& model);

}  // namespace partita
