#include "frontend/hf/router.h"

#include <limits>

#include "ops_info/ops/routing.h"
#include "ops_info/step/full_precision.h"

namespace partita::hf {
namespace {

// It keeps sigmoids that are all 0 from giving NaN, as in transformers.
constexpr double kLeastSum = 1e-20;

Value PlusInFloat32(Value x, Value parameter) {
  return x.builder().Apply("Add", {x, parameter}, {{kFullPrecision, 1}});
}

Value Shares(Value scores) { return scores / (ReduceSum(scores, {2}, true) + kLeastSum); }

Value Logits(const DecoderParts& parts, Value x) {
  const int64_t experts = parts.settings.routing->experts;
  const RoutingTraits& traits = parts.family.routing;
  DecoderBuilder& builder = parts.builder;
  const Value weight = builder.Parameter("weight", {experts, x.dim(-1)}, parts.Start());
  builder.NoteRouter(weight);
  const Value product =
      x.builder().Apply("MatMul", {x, weight}, {{"equation", "bsi,oi->bso"}, {kFullPrecision, 1}});
  if (!traits.has_biases) return product;
  return PlusInFloat32(product, builder.Parameter("bias", {experts}, parts.Start()));
}

// Puts the experts outside a token's best groups behind all others.
Value WithinBestGroups(Value merits, const ExpertGroups& groups) {
  const int64_t rows = merits.dim(0);
  const int64_t tokens = merits.dim(1);
  const Value grouped = Reshape(merits, {rows, tokens, groups.count, merits.dim(2) / groups.count});
  const Value group_merits =
      groups.judged_by == 1
          ? ReduceMax(grouped, {3})
          : ReduceSum(GatherElements(grouped, TopIndices(grouped, 3, groups.judged_by), 3), {3});
  const Value best =
      Reshape(TopIndices(group_merits, 2, groups.chosen), {rows, tokens, groups.chosen, 1});
  const Value is_best = Binary("Equal", best, Iota(merits.builder(), groups.count));
  const Value zero = ScalarLike(merits, 0);
  const Value lowest = ScalarLike(merits, std::numeric_limits<float>::lowest());
  const Value penalties = ReduceMax(Where(is_best, zero, lowest), {2});
  return Reshape(grouped + Reshape(penalties, {rows, tokens, groups.count, 1}), merits.shape());
}

Value Choose(Value merits, const RoutingSettings& routing) {
  return TopIndices(routing.groups ? WithinBestGroups(merits, *routing.groups) : merits, 2,
                    routing.chosen);
}

// The logits are in the order of their softmax, and round to fewer ties.
Routes RouteBySoftmax(Value logits, const RoutingSettings& routing) {
  const Value ids = Choose(logits, routing);
  const Value shares = Softmax(logits, 2);
  const Value gates = routing.normalizes ? Softmax(GatherElements(logits, ids, 2), 2)
                                         : GatherElements(shares, ids, 2);
  return {RoutedBy(ids, shares), gates};
}

// The bias moves the choice, and not the gates.
Routes RouteBySigmoid(Value logits, Value bias, const RoutingSettings& routing) {
  const Value scores = Unary("Sigmoid", logits);
  const Value ids = Choose(PlusInFloat32(scores, bias), routing);
  const Value chosen = GatherElements(scores, ids, 2);
  const Value gates = routing.normalizes ? Shares(chosen) : chosen;
  return {RoutedBy(ids, Shares(scores), bias), gates};
}

}  // namespace

Routes Route(const DecoderParts& parts, Value x) {
  const RoutingSettings& routing = *parts.settings.routing;
  const RoutingTraits& traits = parts.family.routing;
  const DecoderBuilder::Module module(parts.builder, traits.router);
  const Value logits = Logits(parts, x);
  Routes routes =
      traits.scores_by_sigmoid
          ? RouteBySigmoid(logits,
                           parts.builder.RoutingBias("e_score_correction_bias", routing.experts),
                           routing)
          : RouteBySoftmax(logits, routing);
  if (routing.scale != 1) routes.gates = routes.gates * routing.scale;
  return routes;
}

}  // namespace partita::hf
