#pragma once

#include "frontend/hf/decoder_parts.h"

namespace partita::hf {

// A rotary embedding in the graph. See RotaryWaves.
struct Rotation {
  Value frequencies;
  double amplitude = 1;
  double score_gain = 1;
};

// These two add the module "self_attn". Here runs of query heads may share keys and values.
Value SelfAttention(const DecoderParts& parts, Value x, const LayerSettings& layer,
                    const Rotation& rotation);

// DeepSeek's, whose keys and values all come from one narrow vector for each token.
Value LatentAttention(const DecoderParts& parts, Value x, const Rotation& rotation);

}  // namespace partita::hf
