#pragma once

#include <cstdint>
#include <string>

#include "frontend/model.h"

namespace partita {

// Protobuf cannot hold a message of 2 GiB.
inline constexpr int64_t kMaxOnnxFileBytes = (int64_t{1} << 31) - 1;

// Writes the file that `model` came from to `target`, with each parameter's values taken from
// `weights`, a few megabytes at a time and in the file's order. If that would pass
// `max_file_bytes`, the values go to a second file beside it. A crash leaves the old model or the
// new one, and `target` may be the source.
void SaveOnnx(const Model& model, const std::string& target, const WeightReader& weights,
              int64_t max_file_bytes = kMaxOnnxFileBytes);

}  // namespace partita
