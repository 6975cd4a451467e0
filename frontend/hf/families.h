#pragma once

// The table of the model types that are built from a config.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/hf/config.h"

namespace partita::hf {

class DecoderBuilder;

// What transformers takes for a key that is absent. An empty one follows from the other keys, or
// means that there is no such thing.
struct Defaults {
  int64_t vocabulary = 32'000;
  int64_t positions = 2048;
  int64_t width = 4096;
  int64_t inner_width = 11'008;
  int64_t layers = 32;
  int64_t heads = 32;
  std::optional<int64_t> key_heads;
  std::optional<int64_t> head_width;
  std::string_view activation = "silu";
  double epsilon = 1e-6;
  bool tied = false;
  std::optional<int64_t> padding_token;
  std::optional<int64_t> window;
  std::optional<double> score_cap;
  std::optional<double> logit_cap;
  // Of "query_pre_attn_scalar" and "original_max_position_embeddings". A family without the first
  // does not read that key.
  std::optional<double> query_scalar;
  std::optional<double> original_positions;
};

// Which linear layers have a bias.
enum class Biases : uint8_t {
  kNone,
  kQueryKeyValue,
  kAttentionByKey,        // Those of attention, if "attention_bias" says so.
  kAttentionAndMlpByKey,  // And those of the MLP, if "mlp_bias" does.
};

// Which layers attend through a window. "layer_types" overrules all but kNone and kAll.
enum class WindowedLayers : uint8_t {
  kNone,
  kAll,
  kAllUnlessListed,
  kLastIfSwitchedOn,  // By "use_sliding_window", from "max_window_layers" on.
  kEveryOther,
  kByPattern,  // All but each "sliding_window_pattern"th.
};

// How a family's decoder departs from the plainest one, and which further keys it reads.
struct Traits {
  const char* activation_key = "hidden_act";
  Biases biases = Biases::kNone;
  WindowedLayers windowed = WindowedLayers::kNone;
  bool scales_embedding = false;   // By the root of the width.
  bool norms_add_one = false;      // To their weights, which start at 0.
  bool norms_heads = false;        // Of queries and of keys.
  bool norms_branch_ends = false;  // Before attention and the MLP join the residual stream.
  bool joins_projections = false;  // As qkv_proj and gate_up_proj.
  bool drops_branch_ends = false;  // At the rate "resid_pdrop".
  bool may_rotate_part = false;    // Of each head.
  bool has_two_rotaries = false;   // One for the layers with a window, and one for the others.
  bool yarn_is_longrope = false;   // As is "su": both are its old names.
  bool may_cap_scores = false;
  bool may_cap_logits = false;
  bool may_be_bidirectional = false;
};

// How files of weights name the tensors.
struct TensorNames {
  std::string prefix = "model.";  // Of every parameter but the head.
  // What a file may have in its place. A model that was saved without its head has no prefix.
  std::string other_prefix;
  std::optional<std::string> other_head;
  std::vector<std::string> vision;  // Globs for tensors that do not train, and are saved unchanged.
};

struct Family {
  std::string_view model_type;
  std::vector<std::string_view> architectures;  // The first is the one that is built.
  // Adds the whole model, from its input to its logits.
  void (*build)(const Family&, const Config&, DecoderBuilder&) = nullptr;
  TensorNames names;
  const char* text_section = nullptr;  // Where the config has the decoder's keys, if not on top.
  Defaults defaults;
  Traits traits;
};

const std::vector<Family>& Families();
// Null if there is none.
const Family* FindFamily(std::string_view model_type);

void BuildGpt2(const Family& family, const Config& config, DecoderBuilder& builder);
// The decoder with rotary positions, RMS norms and a gated MLP.
void BuildDecoder(const Family& family, const Config& config, DecoderBuilder& builder);

}  // namespace partita::hf
