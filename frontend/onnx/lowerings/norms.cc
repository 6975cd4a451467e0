#include <algorithm>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

constexpr double kDefaultEpsilon = 1e-5;

// `x` with the dimensions from `axis` on merged into one.
Value RowsFrom(Value x, int axis) {
  return Reshape(x, Joined(DimsOf(x, 0, axis), {NumElements(DimsOf(x, axis, x.rank()))}));
}

Value OnesFor(const NodeContext& node, Value rows) {
  return node.Filled({rows.dim(-1)}, 1, rows.dtype());
}

// A scale or a bias as one vector for all rows; empty if the rows have different ones.
Value AsRowVector(Value operand, Value x, int axis) {
  if (!operand || operand.rank() > x.rank()) return {};
  operand = WithRank(operand, x.rank());
  if (NumElements(DimsOf(operand, 0, axis)) > 1) return {};
  const Shape row = DimsOf(x, axis, x.rank());
  return Reshape(Expand(operand, Joined(Shape(axis, 1), row)), {NumElements(row)});
}

Values LowerRowNorm(const NodeContext& node, bool rms) {
  const Value x = node.In(0);
  const int axis = node.Axis(-1, x.rank());
  const double epsilon = node.Float("epsilon", kDefaultEpsilon);
  const Value rows = RowsFrom(x, axis);
  const Value scale = AsRowVector(node.In(1), x, axis);
  const Value bias = scale ? AsRowVector(node.InOrNone(2), x, axis) : Value();
  const Value factor = scale ? scale : OnesFor(node, rows);
  Value y = Reshape(rms ? RmsNorm(rows, factor, epsilon) : LayerNorm(rows, factor, bias, epsilon),
                    x.shape());
  if (!scale) y = y * node.In(1);
  if (!bias && node.Has(2)) y = y + node.In(2);
  if (!node.Wants(1) && !node.Wants(2)) return {y};

  const Shape statistics = Joined(DimsOf(x, 0, axis), Shape(x.rank() - axis, 1));
  const Value mean = ReduceMean(rows, {axis}, true);
  const Value deviation = rows - mean;
  const Value variance = ReduceMean(deviation * deviation, {axis}, true);
  return {y, Reshape(mean, statistics), Reshape(Unary("Rsqrt", variance + epsilon), statistics)};
}

Values NormalizeGroups(const NodeContext& node, int64_t groups) {
  const Value x = node.InOfRank(0, 2);
  const int64_t channels = x.dim(1);
  if (groups < 1 || channels % groups != 0) {
    throw InputError("{} channels do not make {} groups", channels, groups);
  }
  const Value rows = Reshape(x, {x.dim(0), groups, SizeOf(x) / x.dim(0) / groups});
  const Value normalized =
      LayerNorm(rows, OnesFor(node, rows), {}, node.Float("epsilon", kDefaultEpsilon));
  // Opset 18 has a scale and a bias for each group, later ones for each channel.
  const auto per_channel = [&](Value vector) {
    const int64_t count = SizeOf(vector) == groups ? groups : channels;
    return AlongAxis(Expand(Reshape(vector, {count, 1}), {count, channels / count}), 1, x.rank());
  };
  const Value scaled = Reshape(normalized, x.shape()) * per_channel(node.In(1));
  return {scaled + per_channel(node.In(2))};
}

// The value that a running statistic has after the nodes so far, as a module may run twice.
Value Latest(Value statistic) {
  for (const StateUpdate& update : statistic.builder().graph().updates) {
    if (update.parameter == statistic.id()) return statistic.builder().ValueOf(update.value);
  }
  return statistic;
}

Value Blend(Value running, Value current, double momentum, double correction = 1) {
  const Value kept = running * momentum;
  return kept + current * ((1 - momentum) * correction);
}

void Track(Value statistic, Value current, double momentum, double correction = 1) {
  if (statistic.tensor().kind != TensorKind::kParameter) return;
  const Value blended = Blend(Latest(statistic), current, momentum, correction);
  std::erase_if(statistic.builder().graph().updates,
                [&](const StateUpdate& update) { return update.parameter == statistic.id(); });
  statistic.builder().Update(statistic, blended);
}

Values LowerBatchNormalization(NodeContext& node) {
  const Value x = node.InOfRank(0, 2);
  const BatchStatistics running{node.In(3), node.In(4)};
  const double epsilon = node.Float("epsilon", kDefaultEpsilon);
  for (int i = 1; i <= 4; ++i) {
    if (node.In(i).shape() != Shape{x.dim(1)}) {
      throw InputError("input {} has shape {}, but there are {} channels", i,
                       ToString(node.In(i).shape()), x.dim(1));
    }
  }
  // A layer that keeps no statistics is exported with constants in their place.
  const bool tracks = !IsConstant(Unexpanded(running.mean));
  if (!IsInTrainingMode(node.node()) || (tracks && !node.state().options.training)) {
    return {BatchNorm(x, node.In(1), node.In(2), running, epsilon, false), running.mean,
            running.variance};
  }
  const BatchStatistics batch = StatisticsOfBatch(x);
  const Value y = BatchNorm(x, node.In(1), node.In(2), batch, epsilon, true);
  const double momentum = node.Float("momentum", 0.9);
  const double count = static_cast<double>(SizeOf(x)) / x.dim(1);
  // PyTorch stores the unbiased variance, while the operator's own output is the biased one.
  Track(running.mean, batch.mean, momentum);
  Track(running.variance, batch.variance, momentum, count / std::max(count - 1, 1.0));
  return {y, Blend(running.mean, batch.mean, momentum),
          Blend(running.variance, batch.variance, momentum)};
}

}  // namespace

void AddNormLowerings(LoweringTable& table) {
  table["BatchNormalization"] = {LowerBatchNormalization, 9};
  table["GroupNormalization"] = {
      [](NodeContext& node) { return NormalizeGroups(node, node.Int("num_groups", 0)); }};
  table["InstanceNormalization"] = {
      [](NodeContext& node) { return NormalizeGroups(node, node.InOfRank(0, 2).dim(1)); }};
  table["LayerNormalization"] = {[](NodeContext& node) { return LowerRowNorm(node, false); }};
  table["RMSNormalization"] = {[](NodeContext& node) { return LowerRowNorm(node, true); }};
}

}  // namespace partita::frontend
