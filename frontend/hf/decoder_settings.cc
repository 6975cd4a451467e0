#include "frontend/hf/decoder_settings.h"

#include <algorithm>
#include <cmath>

namespace partita::hf {
namespace {

void ReadSizes(const Defaults& defaults, const Config& config, DecoderSettings& settings) {
  settings.vocabulary = config.Count("vocab_size", defaults.vocabulary);
  settings.positions = config.Count("max_position_embeddings", defaults.positions, kMaxPositions);
  settings.width = config.Count("hidden_size", defaults.width);
  settings.inner_width = config.Count("intermediate_size", defaults.inner_width);
  settings.layers.resize(config.Count("num_hidden_layers", defaults.layers, kMaxLayers));
  settings.heads = config.Count("num_attention_heads", defaults.heads);
}

void RequireEvenHeads(const Config& config, const char* key, int64_t head_width) {
  if (head_width % 2 == 0) return;
  config.Refuse(
      key, fmt::format("heads are {} wide, and rotary embedding needs an even width", head_width));
}

void ReadHeads(const Defaults& defaults, const Config& config, DecoderSettings& settings) {
  const int64_t width = settings.width;
  const int64_t heads = settings.heads;
  const char* key_heads = "num_key_value_heads";
  settings.key_heads = config.Count(
      key_heads, config.IsNull(key_heads) ? heads : defaults.key_heads.value_or(heads));
  if (heads % settings.key_heads != 0) {
    config.Refuse(key_heads, fmt::format("it must divide the {} heads, which {} does not", heads,
                                         settings.key_heads));
  }
  settings.head_width =
      config.Count("head_dim", defaults.head_width.value_or(std::max<int64_t>(width / heads, 1)),
                   kMaxWidth / heads);
  if (!config.Has("head_dim") && !defaults.head_width && width % heads != 0) {
    config.Refuse("num_attention_heads",
                  fmt::format("{} heads do not divide the width of {}", heads, width));
  }
  RequireEvenHeads(config, "head_dim", settings.head_width);
}

void ReadLatentHeads(const Traits& traits, const Config& config, DecoderSettings& settings) {
  const int64_t widest = kMaxWidth / settings.heads;
  settings.key_heads = settings.heads;
  settings.head_width = config.Count("qk_rope_head_dim", 64, widest);
  RequireEvenHeads(config, "qk_rope_head_dim", settings.head_width);
  const char* pairing = "rope_interleave";
  settings.latent =
      LatentSettings{.query_rank = config.IntegerOrNull("q_lora_rank", 1536, 1, kMaxWidth),
                     .key_rank = config.Count("kv_lora_rank", 512),
                     .plain_width = config.Count("qk_nope_head_dim", 128, widest),
                     .value_width = config.Count("v_head_dim", 128, widest),
                     .interleaves = !traits.may_pair_halves ||
                                    (!config.IsNull(pairing) && config.Flag(pairing, true))};
}

void ReadBiases(const Family& family, const Config& config, DecoderSettings& settings) {
  const Biases biases = family.traits.biases;
  const bool reads_mlp = biases == Biases::kAttentionAndMlpByKey;
  const bool reads_attention = reads_mlp || biases == Biases::kAttentionByKey;
  settings.output_bias =
      reads_attention && config.Flag("attention_bias", family.defaults.attention_bias);
  settings.input_bias = settings.output_bias || biases == Biases::kQueryKeyValue;
  settings.mlp_bias = reads_mlp && config.Flag("mlp_bias", false);
}

// Whether each layer has a window, by "layer_types". Empty if that is not set.
std::vector<bool> ListedAsWindowed(const Config& config, int64_t layers) {
  std::vector<bool> windowed;
  for (const std::string& type : config.Texts("layer_types")) {
    if (type != "sliding_attention" && type != "full_attention" && type != "attention") {
      config.RefuseAsLacking(
          "layer_types",
          fmt::format("partita builds full_attention and sliding_attention, not {:.80}", type));
    }
    windowed.push_back(type == "sliding_attention");
  }
  if (config.Has("layer_types") && std::ssize(windowed) != layers) {
    config.Refuse("layer_types",
                  fmt::format("it must have one entry for each of the {} layers", layers));
  }
  return windowed;
}

bool IsWindowedByRule(WindowedLayers rule, const Config& config, bool has_window, int64_t layer) {
  switch (rule) {
    case WindowedLayers::kLastIfSwitchedOn:
      return has_window && layer >= config.Integer("max_window_layers", 28, 0, kMaxLayers);
    case WindowedLayers::kEveryOther: return layer % 2 == 0;
    case WindowedLayers::kByPattern:
      return (layer + 1) % config.Count("sliding_window_pattern", 6, kMaxLayers) != 0;
    default: return has_window;
  }
}

void ReadWindows(const Family& family, const Config& config, std::vector<LayerSettings>& layers) {
  const WindowedLayers rule = family.traits.windowed;
  if (rule == WindowedLayers::kNone) return;
  const bool has_switch =
      rule == WindowedLayers::kAllIfSwitchedOn || rule == WindowedLayers::kLastIfSwitchedOn;
  const bool is_off = has_switch && !config.Flag("use_sliding_window", false);
  const std::optional<int64_t> window =
      is_off ? std::nullopt
             : config.IntegerOrNull("sliding_window", family.defaults.window, 1, kMaxPositions);
  const bool has_list = rule != WindowedLayers::kAll && rule != WindowedLayers::kAllIfSwitchedOn;
  const std::vector<bool> listed =
      has_list ? ListedAsWindowed(config, layers.size()) : std::vector<bool>();
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (listed.empty() ? !IsWindowedByRule(rule, config, window.has_value(), layer)
                       : !listed[layer]) {
      continue;
    }
    if (!window) {
      config.Refuse(
          is_off ? "use_sliding_window" : "sliding_window",
          fmt::format("layer {} is of the type sliding_attention, so it needs a window", layer));
    }
    layers[layer].window = window;
  }
}

void ReadCaps(const Family& family, const Config& config, DecoderSettings& settings) {
  if (family.traits.may_cap_scores) {
    const std::optional<double> cap =
        config.PositiveOrNull("attn_logit_softcapping", family.defaults.score_cap);
    for (LayerSettings& layer : settings.layers) layer.score_cap = cap;
  }
  if (family.traits.may_cap_logits) {
    settings.logit_cap =
        config.PositiveOrNull("final_logit_softcapping", family.defaults.logit_cap);
  }
}

}  // namespace

Config TextConfig(const Family& family, const Config& whole) {
  return family.text_section != nullptr ? whole.Section(family.text_section) : whole;
}

DecoderSettings ReadDecoderSettings(const Family& family, const Config& whole) {
  const Config config = TextConfig(family, whole);
  const Defaults& defaults = family.defaults;
  const Traits& traits = family.traits;
  if (traits.may_be_bidirectional && config.Flag("use_bidirectional_attention", false)) {
    config.Refuse("use_bidirectional_attention",
                  "partita does not build that, so export the model to ONNX");
  }
  DecoderSettings settings;
  ReadSizes(defaults, config, settings);
  if (traits.has_latent_attention) {
    ReadLatentHeads(traits, config, settings);
  } else {
    ReadHeads(defaults, config, settings);
  }
  ReadBiases(family, config, settings);
  ReadWindows(family, config, settings.layers);
  ReadCaps(family, config, settings);
  settings.routing =
      ReadRoutingSettings(family.routing, config, settings.layers.size(), settings.inner_width);
  if (settings.routing && settings.routing->shared_width == 0 && settings.mlp_bias)
    config.Refuse("mlp_bias", "shared experts of no width would still have a bias");

  if (traits.activation_key != nullptr) {
    settings.activation_name = config.Text(traits.activation_key, defaults.activation);
    settings.activation = ActivationOf(config, traits.activation_key, defaults.activation);
  }
  settings.epsilon = config.NotNegative("rms_norm_eps", defaults.epsilon);
  const int64_t query_width =
      settings.head_width + (settings.latent ? settings.latent->plain_width : 0);
  settings.score_scale =
      1 / std::sqrt(defaults.query_scalar
                        ? config.Positive("query_pre_attn_scalar", defaults.query_scalar)
                        : query_width);
  // The head belongs to the whole model.
  settings.tied = whole.Flag("tie_word_embeddings", defaults.tied);
  if (const std::optional<int64_t> token = config.IntegerOrNull(
          "pad_token_id", defaults.padding_token, -settings.vocabulary, settings.vocabulary - 1)) {
    settings.padding_token = *token < 0 ? *token + settings.vocabulary : *token;
  }
  settings.attention_dropout = config.Rate("attention_dropout", 0);
  if (traits.drops_branch_ends) settings.branch_dropout = config.Rate("resid_pdrop", 0);
  settings.start_deviation = config.NotNegative("initializer_range", 0.02);
  return settings;
}

}  // namespace partita::hf
