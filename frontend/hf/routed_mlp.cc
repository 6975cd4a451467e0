#include "frontend/hf/routed_mlp.h"

#include <string>
#include <vector>

#include "frontend/hf/router.h"
#include "ops_info/ops/experts.h"

namespace partita::hf {
namespace {

using Module = DecoderBuilder::Module;

// The forms are those that transformers reads, with the one that it saves first.
ExpertWeights AddWeights(const DecoderParts& parts) {
  const RoutingSettings& routing = *parts.settings.routing;
  const RoutingTraits& traits = parts.family.routing;
  const int64_t experts = routing.experts;
  const int64_t inner = routing.inner_width;
  const int64_t width = parts.settings.width;
  const auto add = [&](const char* name, const Shape& shape, Initialization start,
                       const std::vector<StoredForm>& forms) {
    const Value parameter = parts.builder.Parameter(name, shape, start);
    parts.builder.StoreAs(parameter, forms);
    return parameter;
  };
  const auto ending = [&](int matrix) {
    return fmt::format(".{}.weight", traits.matrices[matrix]);
  };
  using Forms = std::vector<StoredForm>;
  const bool inputs_first = traits.stores_inputs_first;
  ExpertWeights weights;
  weights.up = add("gate_up_proj", {experts, 2, inner, width}, parts.Start(),
                   inputs_first ? Forms{{.name = "gate_up_proj", .dims = {{0}, {3}, {2, 1}}}}
                                : Forms{{.endings = {ending(0), ending(1)}, .dims = {{2}, {3}}},
                                        {.name = "gate_up_proj", .dims = {{0}, {1, 2}, {3}}}});
  weights.down = add("down_proj", {experts, width, inner}, parts.Start(),
                     inputs_first ? Forms{{.name = "down_proj", .dims = {{0}, {2}, {1}}}}
                                  : Forms{{.endings = {ending(2)}, .dims = {{1}, {2}}},
                                          {.name = "down_proj", .dims = {{0}, {1}, {2}}}});
  if (!traits.has_biases) return weights;
  weights.up_bias = add("gate_up_proj_bias", {experts, 2, inner}, {},
                        Forms{{.name = "gate_up_proj_bias", .dims = {{0}, {2, 1}}}});
  weights.down_bias = parts.builder.Parameter("down_proj_bias", {experts, width}, {});
  return weights;
}

// At the limit itself the whole gradient passes, as through PyTorch's clamp.
Value AtMost(Value x, double limit) {
  const Value bound = ScalarLike(x, limit);
  return Where(Binary("Less", bound, x), bound, x);
}

Value AtLeast(Value x, double limit) {
  const Value bound = ScalarLike(x, limit);
  return Where(Binary("Less", x, bound), bound, x);
}

Value Activate(const DecoderSettings& settings, Value gate, Value up) {
  if (!settings.routing->clamp) return settings.activation(gate) * up;
  const auto [limit, slope] = *settings.routing->clamp;
  gate = AtMost(gate, limit);
  const Value opening = gate * Unary("Sigmoid", gate * slope);
  return (AtLeast(AtMost(up, limit), -limit) + 1.0) * opening;
}

Value RoutedExperts(const DecoderParts& parts, Value x, const Routes& routes) {
  const Module module(parts.builder, "experts");
  return Experts(x, routes.ids, routes.gates, AddWeights(parts),
                 [&](const std::vector<Value>& projections) {
                   return Activate(parts.settings, projections[0], projections[1]);
                 });
}

}  // namespace

Value RoutedMlp(const DecoderParts& parts, Value x) {
  const Module module(parts.builder, parts.family.names.routed_mlp);
  const Value routed = RoutedExperts(parts, x, Route(parts, x));
  const int64_t shared_width = parts.settings.routing->shared_width;
  return shared_width == 0 ? routed : routed + parts.GatedMlp("shared_experts", x, shared_width);
}

}  // namespace partita::hf
