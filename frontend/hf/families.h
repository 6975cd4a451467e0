#pragma once

// The table of the model types that are built from a config.

#include <array>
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
  double rotary_base = 1e4;
  const char* rotary_keys = nullptr;  // As JSON, where they are not those of the type "default".
  bool attention_bias = false;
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

// Which layers attend through a window. "layer_types" overrules all but the first three.
enum class WindowedLayers : uint8_t {
  kNone,
  kAll,
  kAllIfSwitchedOn,  // By "use_sliding_window".
  kAllUnlessListed,
  kLastIfSwitchedOn,  // By "use_sliding_window", from "max_window_layers" on.
  kEveryOther,
  kByPattern,  // All but each "sliding_window_pattern"th.
};

// How a family's decoder departs from the plainest one, and which further keys it reads.
struct Traits {
  const char* activation_key = "hidden_act";  // Null if it reads none.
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
  bool has_sinks = false;
  bool has_latent_attention = false;
  bool may_pair_halves =
      false;  // Latent attention turns neighbours, unless "rope_interleave" is off.
};

// Which layers have routed experts in place of one MLP.
enum class RoutedLayers : uint8_t {
  kNone,
  kAll,
  kByStepUnlessListed,  // Each "decoder_sparse_step"th, but for "mlp_only_layers".
  kAfterDenseOnes,      // From "first_k_dense_replace" on.
};

// Whether a token's gates are scaled to a sum of 1. The switch is "norm_topk_prob".
enum class Normalizing : uint8_t { kAlways, kIfSwitchedOn, kUnlessSwitchedOff, kNever };

// Whether a token first chooses groups of experts, and by which of their scores.
enum class Grouping : uint8_t {
  kNone,
  kByBestIfSwitchedOn,  // By "topk_method".
  kByBestTwo,
};

// A family's routed layers. The numbers are the defaults of keys: a family does not read a key
// whose default is empty, and requires a count whose default is 0.
struct RoutingTraits {
  RoutedLayers layers = RoutedLayers::kNone;
  const char* experts_key = "num_local_experts";
  const char* other_experts_key = "num_experts";  // It wins where a config has both.
  int64_t experts = 0;
  int64_t chosen = 0;
  std::optional<int64_t> inner_width;  // Without it, experts are as wide as a dense MLP.
  std::optional<int64_t> shared_experts;
  int64_t dense_layers = 0;
  Grouping grouping = Grouping::kNone;
  int64_t groups = 0;
  int64_t chosen_groups = 0;
  Normalizing normalizing = Normalizing::kAlways;
  std::optional<double> scale;
  double balance_loss = 0.001;
  bool scores_by_sigmoid = false;  // And has a routing bias. If not, by softmax.
  bool may_jitter = false;
  bool clamps = false;
  bool has_biases = false;           // In the router and in each expert.
  bool stores_inputs_first = false;  // For all experts at once, with gate and up in turns.
  const char* router = "gate";
  std::array<const char*, 3> matrices = {"gate_proj", "up_proj", "down_proj"};  // Of one expert.
};

// How files of weights name the tensors.
struct TensorNames {
  std::string prefix = "model.";  // Of every parameter but the head.
  // What a file may have in its place. A model that was saved without its head has no prefix.
  std::string other_prefix;
  std::optional<std::string> other_head;
  std::vector<std::string> vision;  // Globs for tensors that do not train, and are saved unchanged.
  std::string routed_mlp = "mlp";   // A file may call it "mlp" all the same, as transformers does.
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
  RoutingTraits routing;
};

const std::vector<Family>& Families();
// Null if there is none.
const Family* FindFamily(std::string_view model_type);

void BuildGpt2(const Family& family, const Config& config, DecoderBuilder& builder);
// The decoder with rotary positions, RMS norms and a gated MLP or routed experts.
void BuildDecoder(const Family& family, const Config& config, DecoderBuilder& builder);

}  // namespace partita::hf
