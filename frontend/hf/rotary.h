#pragma once

#include <cstdint>
#include <vector>

#include "frontend/hf/config.h"
#include "graph/array.h"

namespace partita::hf {

inline constexpr int64_t kMaxRotaryElements = 1 << 28;

// Radians per position for each of a head's width / 2 pairs, from "rope_parameters" or the older
// "rope_theta" and "rope_scaling". `positions` is the model's longest sequence.
std::vector<float> RotaryFrequencies(const Config& config, int64_t width, int64_t positions);

// Both are float32 [1, sequence, 1, width].
struct RotaryTables {
  Array cosine;
  Array sine;
};

RotaryTables MakeRotaryTables(const std::vector<float>& frequencies, int64_t sequence);

}  // namespace partita::hf
