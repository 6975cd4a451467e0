#include <algorithm>
#include <cmath>
#include <map>

#include "frontend/hf/decoder_builder.h"
#include "frontend/hf/decoder_settings.h"
#include "frontend/hf/families.h"
#include "frontend/hf/rotary.h"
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

    auto [x, table] = Embed(ids);
    for (size_t layer = 0; layer < settings_.layers.size(); ++layer) {
      const Module module(builder_, fmt::format("layers.{}", layer));
      x = Layer(x, settings_.layers[layer]);
    }
    builder_.Head(Norm("norm", x), table, settings_.tied, start_, settings_.logit_cap);
  }

 private:
  struct Embedding {
    Value rows;
    Value table;
  };

  struct Rotation {
    Value frequencies;
    double amplitude = 1;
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
      rotations_[use] = {builder_.Constant(frequencies), waves.amplitude};
    }
  }

  // Stored plans and checkpoints hold fingerprints, so a setting counts only where it is in use.
  void Identify() {
    if (family_.defaults.query_scalar || traits_.may_rotate_part) {
      builder_.Identify(fmt::format("scores times {}", settings_.score_scale));
    }
    if (settings_.logit_cap) builder_.Identify(fmt::format("logit cap {}", *settings_.logit_cap));
    for (size_t i = 0; i < settings_.layers.size(); ++i) {
      const LayerSettings& layer = settings_.layers[i];
      if (layer.window) builder_.Identify(fmt::format("window {} {}", i, *layer.window));
      if (layer.score_cap) builder_.Identify(fmt::format("score cap {} {}", i, *layer.score_cap));
    }
  }

  Embedding Embed(Value ids) {
    const Module module(builder_, "embed_tokens");
    Initialization start = start_;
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

  Value Layer(Value x, const LayerSettings& layer) {
    const Value attended = SelfAttention(Norm("input_layernorm", x), layer);
    x = x + EndBranch("post_attention_layernorm", attended);
    const char* mlp_norm =
        traits_.norms_branch_ends ? "pre_feedforward_layernorm" : "post_attention_layernorm";
    return x + EndBranch("post_feedforward_layernorm", Mlp(Norm(mlp_norm, x)));
  }

  Value EndBranch(std::string_view norm, Value x) {
    if (traits_.norms_branch_ends) x = Norm(norm, x);
    return traits_.drops_branch_ends ? builder_.Dropout(x, settings_.branch_dropout) : x;
  }

  Value Norm(std::string_view name, Value x) {
    const Module module(builder_, name);
    const Value weight =
        builder_.Parameter("weight", {x.dim(-1)}, {.mean = traits_.norms_add_one ? 0.0 : 1.0});
    return RmsNorm(x, traits_.norms_add_one ? weight + 1.0 : weight, settings_.epsilon);
  }

  Value Linear(std::string_view name, Value x, int64_t outputs, bool has_bias) {
    const Module module(builder_, name);
    const Value weight = builder_.Parameter("weight", {outputs, x.dim(-1)}, start_);
    const Value product = Einsum("bsi,oi->bso", {x, weight});
    return has_bias ? product + builder_.Parameter("bias", {outputs}, {}) : product;
  }

  Value Rotate(Value heads, const Rotation& rotation) {
    const auto turn = [&](Value x) {
      return builder_.Rotate(x, rotation.frequencies, rotation.amplitude);
    };
    const int64_t turned = 2 * rotation.frequencies.dim(0);
    if (turned == settings_.head_width) return turn(heads);
    const std::vector<Value> parts = Split(heads, -1, {turned, settings_.head_width - turned});
    return Concat({turn(parts[0]), parts[1]}, -1);
  }

  Value SelfAttention(Value x, const LayerSettings& layer) {
    const Module module(builder_, "self_attn");
    const int64_t head_width = settings_.head_width;
    const int64_t key_width = settings_.key_heads * head_width;
    const std::vector<int64_t> widths = {settings_.heads * head_width, key_width, key_width};
    std::vector<Value> joined;
    if (traits_.joins_projections) {
      joined =
          Split(Linear("qkv_proj", x, widths[0] + 2 * key_width, settings_.input_bias), -1, widths);
    }
    const auto heads = [&](std::string_view name, int part) {
      const Value flat =
          joined.empty() ? Linear(name, x, widths[part], settings_.input_bias) : joined[part];
      return Reshape(flat, {x.dim(0), x.dim(1), widths[part] / head_width, head_width});
    };
    const auto place = [&](std::string_view norm, Value unplaced) {
      return Rotate(traits_.norms_heads ? Norm(norm, unplaced) : unplaced,
                    rotations_.at(RotaryUseOf(layer)));
    };
    const Value query = place("q_norm", heads("q_proj", 0));
    const Value key = place("k_norm", heads("k_proj", 1));
    const Value attended = builder_.CausalAttention(query, key, heads("v_proj", 2),
                                                    {.scale = settings_.score_scale,
                                                     .dropout = settings_.attention_dropout,
                                                     .window = layer.window.value_or(0),
                                                     .cap = layer.score_cap.value_or(0)});
    return Linear("o_proj", attended, settings_.width, settings_.output_bias);
  }

  Value Mlp(Value x) {
    const Module module(builder_, "mlp");
    const int64_t inner = settings_.inner_width;
    const bool bias = settings_.mlp_bias;
    std::vector<Value> joined;
    if (traits_.joins_projections) {
      joined = Split(Linear("gate_up_proj", x, 2 * inner, bias), -1, {inner, inner});
    }
    const auto project = [&](std::string_view name, int part) {
      return joined.empty() ? Linear(name, x, inner, bias) : joined[part];
    };
    const Value gate = settings_.activation(project("gate_proj", 0));
    return Linear("down_proj", gate * project("up_proj", 1), settings_.width, bias);
  }

  const Family& family_;
  const Traits& traits_ = family_.traits;
  const Config config_;
  const DecoderSettings settings_;
  const Initialization start_{.deviation = settings_.start_deviation};
  DecoderBuilder& builder_;
  std::map<RotaryUse, Rotation> rotations_;
};

}  // namespace

void BuildDecoder(const Family& family, const Config& config, DecoderBuilder& builder) {
  Decoder(family, config, builder).Build();
}

}  // namespace partita::hf
