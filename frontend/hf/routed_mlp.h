#pragma once

#include "frontend/hf/decoder_parts.h"

namespace partita::hf {

// Adds a layer's router, its routed experts and any that all tokens share.
Value RoutedMlp(const DecoderParts& parts, Value x);

}  // namespace partita::hf
