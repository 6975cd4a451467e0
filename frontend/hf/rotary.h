#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "frontend/hf/config.h"
#include "frontend/hf/decoder_settings.h"
#include "frontend/hf/families.h"

namespace partita::hf {

// The layers that one rotary embedding serves.
enum class RotaryUse : uint8_t { kAllLayers, kFullLayers, kWindowedLayers };

struct RotaryWaves {
  std::vector<float> frequencies;  // Radians per position, for each pair of a head that turns.
  float amplitude = 1;
  std::string identity;   // For the fingerprint. It is the same at every length of sequence.
  double score_gain = 1;  // By which latent attention also raises its scores.
};

// From "rope_parameters" or the older "rope_theta" and "rope_scaling". The types that adapt to the
// length of the text adapt to `sequence`.
RotaryWaves ReadRotaryWaves(const Family& family, const Config& config,
                            const DecoderSettings& settings, RotaryUse use, int64_t sequence);

}  // namespace partita::hf
