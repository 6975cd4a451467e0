#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "frontend/hf/families.h"
#include "frontend/hf/rotary.h"
#include "ops_info/ops/functions.h"

namespace partita::hf {
namespace {

using Module = DecoderBuilder::Module;

class Llama {
 public:
  Llama(const Config& config, DecoderBuilder& builder) : config_(config), builder_(builder) {
    if (heads_ % key_heads_ != 0) {
      config.Refuse("num_key_value_heads", fmt::format("it must divide the {} heads", heads_));
    }
    if (!config.Has("head_dim") && width_ % heads_ != 0) {
      config.Refuse("num_attention_heads",
                    fmt::format("{} heads do not divide the width of {}", heads_, width_));
    }
    if (head_width_ % 2 != 0) {
      config.Refuse("head_dim", fmt::format("heads are {} wide, and rotary embedding needs an even "
                                            "width",
                                            head_width_));
    }
  }

  void Build() {
    const Value ids = builder_.InputIds(positions_);
    CheckSequence(ids.dim(1));
    const std::vector<float> frequencies = RotaryFrequencies(config_, head_width_, positions_);
    builder_.Identify(
        fmt::format("llama {} {} {}", epsilon_, config_.Text("hidden_act", "silu"), frequencies));
    const RotaryTables tables = MakeRotaryTables(frequencies, ids.dim(1));
    cosine_ = builder_.Constant(tables.cosine);
    sine_ = builder_.Constant(tables.sine);

    auto [x, table] = Embed(ids);
    for (int64_t layer = 0; layer < layers_; ++layer) {
      const Module module(builder_, fmt::format("layers.{}", layer));
      x = x + SelfAttention(Norm("input_layernorm", x));
      x = x + Mlp(Norm("post_attention_layernorm", x));
    }
    builder_.Head(Norm("norm", x), table, config_.Flag("tie_word_embeddings", false), start_);
  }

 private:
  struct Embedding {
    Value rows;
    Value table;
  };

  void CheckSequence(int64_t sequence) {
    if (sequence * head_width_ > kMaxRotaryElements) {
      throw InputError("{}: rotary tables of {} x {} are over the limit of {} values; lower `seq`",
                       config_.path(), sequence, head_width_, kMaxRotaryElements);
    }
    if (config_.Count("sliding_window", sequence, kMaxPositions) < sequence) {
      config_.RefuseAsLacking("sliding_window");
    }
    if (sequence > positions_) {
      builder_.Warn(fmt::format("sequences of {} are longer than \"max_position_embeddings\", {}",
                                sequence, positions_));
    }
  }

  Embedding Embed(Value ids) {
    const Module module(builder_, "embed_tokens");
    Initialization start = start_;
    if (config_.Has("pad_token_id")) {
      const int64_t token = config_.Integer("pad_token_id", 0, -vocabulary_, vocabulary_ - 1);
      start.zero_row = token < 0 ? token + vocabulary_ : token;
    }
    const Value table = builder_.Parameter("weight", {vocabulary_, width_}, start);
    const Value rows = Gather(table, ids, 0);
    if (!start.zero_row) return {rows, table};
    // As with PyTorch's padding_idx, looking up the padding token sends no gradient to its row.
    const Value is_padding = Binary("Equal", ids, ScalarLike(ids, *start.zero_row));
    const Value mask = Reshape(is_padding, {ids.dim(0), ids.dim(1), 1});
    return {Where(mask, StopGradient(rows), rows), table};
  }

  Value Norm(std::string_view name, Value x) {
    const Module module(builder_, name);
    return RmsNorm(x, builder_.Parameter("weight", {width_}, {.mean = 1}), epsilon_);
  }

  Value Linear(std::string_view name, Value x, int64_t outputs, bool has_bias) {
    const Module module(builder_, name);
    const Value weight = builder_.Parameter("weight", {outputs, x.dim(-1)}, start_);
    const Value product = Einsum("bsi,oi->bso", {x, weight});
    return has_bias ? product + builder_.Parameter("bias", {outputs}, {}) : product;
  }

  Value Heads(std::string_view name, Value x, int64_t heads) {
    const Value flat = Linear(name, x, heads * head_width_, attention_bias_);
    return Reshape(flat, {x.dim(0), x.dim(1), heads, head_width_});
  }

  Value SelfAttention(Value x) {
    const Module module(builder_, "self_attn");
    const Value query = Rotary(Heads("q_proj", x, heads_), cosine_, sine_);
    const Value key = Rotary(Heads("k_proj", x, key_heads_), cosine_, sine_);
    const Value value = Heads("v_proj", x, key_heads_);
    x = builder_.CausalAttention(query, key, value, 1 / std::sqrt(head_width_), dropout_);
    return Linear("o_proj", x, width_, attention_bias_);
  }

  Value Mlp(Value x) {
    const Module module(builder_, "mlp");
    const Value gate = activation_(Linear("gate_proj", x, inner_width_, mlp_bias_));
    const Value up = Linear("up_proj", x, inner_width_, mlp_bias_);
    return Linear("down_proj", gate * up, width_, mlp_bias_);
  }

  static constexpr int64_t kMaxPositions = int64_t{1} << 40;

  const Config& config_;
  DecoderBuilder& builder_;
  const int64_t vocabulary_ = config_.Count("vocab_size", 32000);
  const int64_t positions_ = config_.Count("max_position_embeddings", 2048, kMaxPositions);
  const int64_t width_ = config_.Count("hidden_size", 4096);
  const int64_t inner_width_ = config_.Count("intermediate_size", 11008);
  const int64_t layers_ = config_.Count("num_hidden_layers", 32, kMaxLayers);
  const int64_t heads_ = config_.Count("num_attention_heads", 32);
  const int64_t key_heads_ = config_.Count("num_key_value_heads", heads_);
  const int64_t head_width_ =
      config_.Count("head_dim", std::max<int64_t>(width_ / heads_, 1), kMaxWidth / heads_);
  const Activation activation_ = ActivationOf(config_, "hidden_act", "silu");
  const double epsilon_ = config_.NotNegative("rms_norm_eps", 1e-6);
  const bool attention_bias_ = config_.Flag("attention_bias", false);
  const bool mlp_bias_ = config_.Flag("mlp_bias", false);
  const double dropout_ = config_.Rate("attention_dropout", 0);
  const Initialization start_{.deviation = config_.NotNegative("initializer_range", 0.02)};
  Value cosine_;
  Value sine_;
};

}  // namespace

void BuildLlama(const Config& config, DecoderBuilder& builder) { Llama(config, builder).Build(); }

}  // namespace partita::hf
