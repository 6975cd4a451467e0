#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"

namespace partita::hf {

inline constexpr const char* kTokensInput = "input_ids";
inline constexpr int64_t kMaxAssumedSequence = 1024;

// The length of the job's rows, if its settings or its data tell.
std::optional<int64_t> SequenceOf(const ModelOptions& options);

// A decoder's [batch, sequence]. A report that is given no length takes `assumed`, with a warning.
// Throws InputError, naming `path`.
Shape TokenShape(const std::string& path, ModelOptions options, int64_t assumed,
                 std::vector<std::string>& warnings);

}  // namespace partita::hf
