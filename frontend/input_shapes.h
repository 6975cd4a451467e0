#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"

namespace partita {

struct DeclaredDim {
  std::optional<int64_t> extent;  // Empty if it is open.
  std::string symbol;             // May be empty. Open dimensions with one symbol are equal.
};

struct DeclaredInput {
  std::string name;
  std::vector<DeclaredDim> dims;
};

// The shape of each input. An open dimension is settled by the first of these that applies:
// options.dims, options.batch (first dimensions), options.sequence (second dimensions), the data,
// options.assume_open_dims. Throws InputError, naming `path` and the setting to use, if a dimension
// stays open or if an option contradicts the model.
std::vector<Shape> ResolveInputShapes(const std::string& path,
                                      const std::vector<DeclaredInput>& inputs,
                                      const ModelOptions& options,
                                      std::vector<std::string>& warnings);

}  // namespace partita
