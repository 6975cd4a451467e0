#include <algorithm>
#include <cmath>
#include <map>

#include "frontend/hf/attention.h"
#include "frontend/hf/decoder_parts.h"
#include "frontend/hf/families.h"
#include "frontend/hf/rotary.h"
#include "frontend/hf/routed_mlp.h"
#include "ops_info/ops/functions.h"

namespace partita::hf {
namespace {

using Module = DecoderBuilder::Module;

class Decoder {
 public:
  Decoder(const Family& family, const Config& whole, DecoderBuilder& builder)
      : family_(family),
        config_(TextConfig(family, whole)),
        settings_(ReadDecoderSettings(family, whole)),
        builder_(builder) {}

  void Build() {
    const Value ids = builder_.InputIds(settings_.positions);
    CheckSequence(ids.dim(1));
    AddRotations(ids.dim(1));
    Identify();
    if (settings_.routing) FollowRouting(*settings_.routing);

    auto [x, table] = Embed(ids);
    for (size_t layer = 0; layer < settings_.layers.size(); ++layer) {
      const Module module(builder_, fmt::format("layers.{}", layer));
      x = Layer(x, layer);
    }
    builder_.Head(parts_.Norm("norm", x), table, settings_.tied, parts_.Start(),
                  settings_.logit_cap);
  }

 private:
  struct Embedding {
    Value rows;
    Value table;
  };

  void CheckSequence(int64_t sequence) {
    // In such a family transformers heeds the key when it generates, but not when it trains.
    if (traits_.windowed == WindowedLayers::kNone &&
        config_.Count("sliding_window", sequence, kMaxPositions) < sequence) {
      config_.RefuseAsLacking("sliding_window");
    }
    if (sequence > settings_.positions) {
      builder_.Warn(fmt::format("sequences of {} are longer than \"max_position_embeddings\", {}",
                                sequence, settings_.positions));
    }
  }

  RotaryUse RotaryUseOf(const LayerSettings& layer) const {
    if (!traits_.has_two_rotaries) return RotaryUse::kAllLayers;
    return layer.window ? RotaryUse::kWindowedLayers : RotaryUse::kFullLayers;
  }

  void AddRotations(int64_t sequence) {
    for (const LayerSettings& layer : settings_.layers) {
      const RotaryUse use = RotaryUseOf(layer);
      if (rotations_.contains(use)) continue;
      const RotaryWaves waves = ReadRotaryWaves(family_, config_, settings_, use, sequence);
      builder_.Identify(fmt::format("{} {} {} {}", family_.model_type, settings_.epsilon,
                                    settings_.activation_name, waves.identity));
      const Array frequencies(DType::kFloat32, {std::ssize(waves.frequencies)});
      std::ranges::copy(waves.frequencies, frequencies.values<float>().begin());
      rotations_[use] = {builder_.Constant(frequencies), waves.amplitude, waves.score_gain};
    }
  }

  // Stored plans and checkpoints hold fingerprints, so a setting counts only where it is in use.
  void Identify() {
    if (family_.defaults.query_scalar || traits_.may_rotate_part) {
      builder_.Identify(fmt::format("scores times {}", settings_.score_scale));
    }
    if (const std::optional<LatentSettings>& latent = settings_.latent) {
      builder_.Identify(
          fmt::format("{} latent heads, interleaved {}", settings_.heads, latent->interleaves));
    }
    if (settings_.routing) builder_.Identify(settings_.routing->Identity());
    if (settings_.logit_cap) builder_.Identify(fmt::format("logit cap {}", *settings_.logit_cap));
    for (size_t i = 0; i < settings_.layers.size(); ++i) {
      const LayerSettings& layer = settings_.layers[i];
      if (layer.window) builder_.Identify(fmt::format("window {} {}", i, *layer.window));
      if (layer.score_cap) builder_.Identify(fmt::format("score cap {} {}", i, *layer.score_cap));
    }
  }

  void FollowRouting(const RoutingSettings& routing) {
    if (routing.jitter > 0 && builder_.adds_noise()) {
      config_.Refuse("router_jitter_noise",
                     "partita adds no such noise, so set it to 0, or pass `dropout=0`");
    }
    for (const std::string& warning : routing.warnings) builder_.Warn(warning);
    builder_.SetBalanceLoss(routing.balance_loss);
  }

  Embedding Embed(Value ids) {
    const Module module(builder_, "embed_tokens");
    Initialization start = parts_.Start();
    start.zero_row = settings_.padding_token;
    const Value table =
        builder_.Parameter("weight", {settings_.vocabulary, settings_.width}, start);
    Value rows = Gather(table, ids, 0);
    if (settings_.padding_token) {
      // As with PyTorch's padding_idx, looking up the padding token sends no gradient to its row.
      const Value is_padding = Binary("Equal", ids, ScalarLike(ids, *settings_.padding_token));
      const Value mask = Reshape(is_padding, {ids.dim(0), ids.dim(1), 1});
      rows = Where(mask, StopGradient(rows), rows);
    }
    return {traits_.scales_embedding ? rows * std::sqrt(settings_.width) : rows, table};
  }

  Value Layer(Value x, size_t layer) {
    const Value attended = Attend(parts_.Norm("input_layernorm", x), settings_.layers[layer]);
    x = x + EndBranch("post_attention_layernorm", attended);
    const char* mlp_norm =
        traits_.norms_branch_ends ? "pre_feedforward_layernorm" : "post_attention_layernorm";
    return x + EndBranch("post_feedforward_layernorm", Mlp(parts_.Norm(mlp_norm, x), layer));
  }

  Value Attend(Value x, const LayerSettings& layer) {
    const Rotation& rotation = rotations_.at(RotaryUseOf(layer));
    return settings_.latent ? LatentAttention(parts_, x, rotation)
                            : SelfAttention(parts_, x, layer, rotation);
  }

  Value Mlp(Value x, size_t layer) {
    if (settings_.routing && settings_.routing->is_routed[layer]) return RoutedMlp(parts_, x);
    return parts_.GatedMlp("mlp", x, settings_.inner_width);
  }

  Value EndBranch(std::string_view norm, Value x) {
    if (traits_.norms_branch_ends) x = parts_.Norm(norm, x);
    return traits_.drops_branch_ends ? builder_.Dropout(x, settings_.branch_dropout) : x;
  }

  const Family& family_;
  const Traits& traits_ = family_.traits;
  const Config config_;
  const DecoderSettings settings_;
  DecoderBuilder& builder_;
  const DecoderParts parts_{family_, settings_, builder_};
  std::map<RotaryUse, Rotation> rotations_;
};

}  // namespace

void BuildDecoder(const Family& family, const Config& config, DecoderBuilder& builder) {
  Decoder(family, config, builder).Build();
}

}  // namespace partita::hf
