#pragma once

#include "frontend/hf/config.h"
#include "frontend/hf/decoder_builder.h"

namespace partita::hf {

// Each adds a whole model, input to logits. Absent keys take transformers' defaults.
void BuildGpt2(const Config& config, DecoderBuilder& builder);
void BuildLlama(const Config& config, DecoderBuilder& builder);

}  // namespace partita::hf
