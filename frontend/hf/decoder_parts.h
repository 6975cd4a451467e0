#pragma once

#include <cstdint>
#include <string_view>

#include "frontend/hf/decoder_builder.h"
#include "frontend/hf/decoder_settings.h"
#include "frontend/hf/families.h"

namespace partita::hf {

// The small modules that a decoder's layers are made of.
struct DecoderParts {
  const Family& family;
  const DecoderSettings& settings;
  DecoderBuilder& builder;

  // How a matrix starts.
  Initialization Start() const { return {.deviation = settings.start_deviation}; }

  Value Norm(std::string_view name, Value x) const { return Norm(name, x, settings.epsilon); }
  Value Norm(std::string_view name, Value x, double epsilon) const;
  Value Linear(std::string_view name, Value x, int64_t outputs, bool has_bias) const;
  Value GatedMlp(std::string_view name, Value x, int64_t inner_width) const;
};

}  // namespace partita::hf
