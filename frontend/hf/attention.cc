#include "frontend/hf/attention.h"

#include <vector>

namespace partita::hf {
namespace {

// A head's elements past the waves stay as they are.
Value Rotate(DecoderBuilder& builder, Value heads, const Rotation& rotation) {
  const auto turn = [&](Value x) {
    return builder.Rotate(x, rotation.frequencies, rotation.amplitude);
  };
  const int64_t turned = 2 * rotation.frequencies.dim(0);
  if (turned == heads.dim(-1)) return turn(heads);
  const std::vector<Value> parts = Split(heads, -1, {turned, heads.dim(-1) - turned});
  return Concat({turn(parts[0]), parts[1]}, -1);
}

}  // namespace

Value SelfAttention(const DecoderParts& parts, Value x, const LayerSettings& layer,
                    const Rotation& rotation) {
  const DecoderSettings& settings = parts.settings;
  const Traits& traits = parts.family.traits;
  DecoderBuilder& builder = parts.builder;
  const DecoderBuilder::Module module(builder, "self_attn");
  const int64_t head_width = settings.head_width;
  const int64_t key_width = settings.key_heads * head_width;
  const std::vector<int64_t> widths = {settings.heads * head_width, key_width, key_width};
  const auto project = [&](std::string_view name, int64_t outputs) {
    return parts.Linear(name, x, outputs, settings.input_bias);
  };
  std::vector<Value> joined;
  if (traits.joins_projections)
    joined = Split(project("qkv_proj", widths[0] + 2 * key_width), -1, widths);
  const auto heads = [&](std::string_view name, int part) {
    const Value flat = joined.empty() ? project(name, widths[part]) : joined[part];
    return Reshape(flat, {x.dim(0), x.dim(1), widths[part] / head_width, head_width});
  };
  const auto place = [&](std::string_view norm, Value unplaced) {
    return Rotate(builder, traits.norms_heads ? parts.Norm(norm, unplaced) : unplaced, rotation);
  };
  const Value query = place("q_norm", heads("q_proj", 0));
  const Value key = place("k_norm", heads("k_proj", 1));
  const Value value = heads("v_proj", 2);
  AttentionOptions options{.scale = settings.score_scale,
                           .dropout = settings.attention_dropout,
                           .window = layer.window.value_or(0),
                           .cap = layer.score_cap.value_or(0)};
  if (traits.has_sinks) options.sinks = builder.Parameter("sinks", {settings.heads}, parts.Start());
  return parts.Linear("o_proj", builder.CausalAttention(query, key, value, options), settings.width,
                      settings.output_bias);
}

}  // namespace partita::hf
