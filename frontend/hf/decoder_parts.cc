#include "frontend/hf/decoder_parts.h"

#include <vector>

namespace partita::hf {

using Module = DecoderBuilder::Module;

Value DecoderParts::Norm(std::string_view name, Value x, double epsilon) const {
  const Module module(builder, name);
  const bool adds_one = family.traits.norms_add_one;
  const Value weight = builder.Parameter("weight", {x.dim(-1)}, {.mean = adds_one ? 0.0 : 1.0});
  return RmsNorm(x, adds_one ? weight + 1.0 : weight, epsilon);
}

Value DecoderParts::Linear(std::string_view name, Value x, int64_t outputs, bool has_bias) const {
  const Module module(builder, name);
  const Value weight = builder.Parameter("weight", {outputs, x.dim(-1)}, Start());
  const Value product = Einsum("bsi,oi->bso", {x, weight});
  return has_bias ? product + builder.Parameter("bias", {outputs}, {}) : product;
}

Value DecoderParts::GatedMlp(std::string_view name, Value x, int64_t inner_width) const {
  const Module module(builder, name);
  const bool bias = settings.mlp_bias;
  std::vector<Value> joined;
  if (family.traits.joins_projections) {
    joined =
        Split(Linear("gate_up_proj", x, 2 * inner_width, bias), -1, {inner_width, inner_width});
  }
  const auto project = [&](std::string_view projection, int part) {
    return joined.empty() ? Linear(projection, x, inner_width, bias) : joined[part];
  };
  const Value gate = settings.activation(project("gate_proj", 0));
  return Linear("down_proj", gate * project("up_proj", 1), settings.width, bias);
}

}  // namespace partita::hf
