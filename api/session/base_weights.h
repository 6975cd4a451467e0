#pragma once

// Where a job's weights come from, and how a run knows that they are still the same.

#include <cstdint>
#include <string>

#include "frontend/model.h"

namespace partita {

inline constexpr const char* kRandomSource = "random";

// All but the adapters. `source` is as RunOptions::weights, and may be empty only if the model has
// weights of its own.
WeightReader BaseWeightsOf(const Model& model, const std::string& source, uint64_t seed);

// Goes on with BaseWeights::checksums over a tensor's next elements. It starts from 0.
uint32_t ExtendChecksum(uint32_t checksum, const Array& values);

}  // namespace partita
