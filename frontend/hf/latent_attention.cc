#include <vector>

#include "frontend/hf/attention.h"

namespace partita::hf {
namespace {

// transformers does not give these two norms the config's epsilon.
constexpr double kLatentEpsilon = 1e-6;

// Brings each head's even elements before its odd ones, which is how the rotary operator pairs
// them. Queries and keys need not be put back, as their products do not depend on the order.
Value PairsAsHalves(Value heads) {
  const Shape shape = heads.shape();
  const Value pairs = Reshape(heads, {shape[0], shape[1], shape[2], shape[3] / 2, 2});
  return Reshape(Transpose(pairs, {0, 1, 2, 4, 3}), shape);
}

}  // namespace

Value LatentAttention(const DecoderParts& parts, Value x, const Rotation& rotation) {
  const DecoderSettings& settings = parts.settings;
  const LatentSettings& latent = *settings.latent;
  DecoderBuilder& builder = parts.builder;
  const DecoderBuilder::Module module(builder, "self_attn");
  const int64_t turned_width = settings.head_width;
  const auto shape_of = [&](int64_t heads, int64_t width) {
    return Shape{x.dim(0), x.dim(1), heads, width};
  };
  // Each head of the projection, in two parts.
  const auto project = [&](std::string_view name, Value from, int64_t second_width) {
    const int64_t width = latent.plain_width + second_width;
    const Value flat = parts.Linear(name, from, settings.heads * width, /*has_bias=*/false);
    return Split(Reshape(flat, shape_of(settings.heads, width)), -1,
                 {latent.plain_width, second_width});
  };
  const auto turn = [&](Value heads) {
    return builder.Rotate(latent.interleaves ? PairsAsHalves(heads) : heads, rotation.frequencies,
                          rotation.amplitude);
  };

  Value source = x;
  if (latent.query_rank) {
    source = parts.Linear("q_a_proj", x, *latent.query_rank, settings.input_bias);
    source = parts.Norm("q_a_layernorm", source, kLatentEpsilon);
  }
  const std::vector<Value> query_parts =
      project(latent.query_rank ? "q_b_proj" : "q_proj", source, turned_width);
  const Value query = Concat({query_parts[0], turn(query_parts[1])}, -1);

  // All heads share the part of the key that is turned.
  const std::vector<Value> shared = Split(
      parts.Linear("kv_a_proj_with_mqa", x, latent.key_rank + turned_width, settings.input_bias),
      -1, {latent.key_rank, turned_width});
  const Value turned_key = turn(Reshape(shared[1], shape_of(1, turned_width)));
  const std::vector<Value> key_and_value = project(
      "kv_b_proj", parts.Norm("kv_a_layernorm", shared[0], kLatentEpsilon), latent.value_width);
  const Value key =
      Concat({key_and_value[0], Expand(turned_key, shape_of(settings.heads, turned_width))}, -1);

  const Value attended = builder.CausalAttention(
      query, key, key_and_value[1],
      {.scale = settings.score_scale * rotation.score_gain, .dropout = settings.attention_dropout});
  return parts.Linear("o_proj", attended, settings.width, settings.output_bias);
}

}  // namespace partita::hf
