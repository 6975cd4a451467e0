#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/hf/config.h"
#include "frontend/hf/decoder_builder.h"
#include "frontend/hf/families.h"
#include "frontend/hf/routing_settings.h"

namespace partita::hf {

inline constexpr int64_t kMaxPositions = int64_t{1} << 40;

struct LayerSettings {
  std::optional<int64_t> window;    // A query sees this many keys at most, its own included.
  std::optional<double> score_cap;  // Scores become cap * tanh(score / cap).
};

// A head's queries and keys have a plain part, and then one that is turned.
struct LatentSettings {
  std::optional<int64_t> query_rank;  // Without it, one product gives the queries.
  int64_t key_rank = 0;
  int64_t plain_width = 0;
  int64_t value_width = 0;
  bool interleaves = true;  // Neighbours turn together, and not a head's halves.
};

// What a config says of the decoder, whatever its family and spelling. rotary.h reads the rest.
struct DecoderSettings {
  int64_t vocabulary = 0;
  int64_t positions = 0;
  int64_t width = 0;
  int64_t inner_width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_width = 0;  // In latent attention, of the part that is turned.
  std::vector<LayerSettings> layers;
  std::optional<LatentSettings> latent;
  std::optional<RoutingSettings> routing;

  std::string activation_name;
  Activation activation = nullptr;
  double epsilon = 0;
  double score_scale = 1;
  std::optional<double> logit_cap;
  bool input_bias = false;  // On queries, keys and values.
  bool output_bias = false;
  bool mlp_bias = false;
  bool tied = false;
  std::optional<int64_t> padding_token;  // Not negative.

  double attention_dropout = 0;
  double branch_dropout = 0;
  double start_deviation = 0;
};

// The part of a whole config that describes its decoder.
Config TextConfig(const Family& family, const Config& whole);

// Throws InputError, naming the key.
DecoderSettings ReadDecoderSettings(const Family& family, const Config& whole);

}  // namespace partita::hf
