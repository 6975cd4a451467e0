#pragma once

#include <string>

#include "api/session.h"

namespace partita {

// Throws the InputError that SaveWeights would, so that it comes before training.
void RequireSavable(const Job& job, const std::string& path, DType dtype);

// Writes the parameters whole, under the model's own names: as safetensors, or into a copy of the
// model for a path that ends in ".onnx". A Hugging Face model goes into a folder, unless the path
// names a file of weights. The first rank holds a few megabytes at a time.
void SaveWeights(Session& session, const std::string& path, DType dtype = DType::kFloat32);

}  // namespace partita
