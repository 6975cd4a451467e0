#pragma once

#include "frontend/hf/decoder_parts.h"

namespace partita::hf {

// Both are [batch, sequence, choices].
struct Routes {
  Value ids;
  Value gates;
};

// Adds a routed layer's router, which is in float32 under any precision. Of experts with equal
// scores, it chooses the first.
Routes Route(const DecoderParts& parts, Value x);

}  // namespace partita::hf
