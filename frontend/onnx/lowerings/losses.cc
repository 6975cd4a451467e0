#include <numeric>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

// ONNX has the classes along axis 1.
Value ClassesLast(const NodeContext& node) {
  const Value scores = node.InOfRank(0, 2);
  std::vector<int64_t> permutation(scores.rank());
  std::iota(permutation.begin() + 1, permutation.end(), 2);
  permutation.back() = 1;
  const Value moved = Transpose(scores, permutation);
  if (DimsOf(moved, 0, moved.rank() - 1) != node.In(1).shape()) {
    throw InputError("labels {} do not fit scores {}", ToString(node.In(1).shape()),
                     ToString(scores.shape()));
  }
  return moved;
}

int64_t IgnoredLabel(const NodeContext& node) { return node.Int("ignore_index", kIgnoredLabel); }

Value IsIgnored(const NodeContext& node) {
  return Binary("Equal", node.In(1), node.IntConstant({}, {IgnoredLabel(node)}));
}

Value UsableLabels(const NodeContext& node) {
  return Where(IsIgnored(node), node.IntConstant({}, {0}), node.In(1));
}

// `losses` are 0 where the label is ignored.
Value Reduce(const NodeContext& node, Value losses) {
  Value weights = ScalarLike(losses, 1);
  if (node.Has(2)) weights = Gather(node.In(2), UsableLabels(node), 0);
  losses = losses * weights;
  const std::string reduction = node.Choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") return losses;
  const Value total = SumToShape(losses, {});
  if (reduction == "sum") return total;
  return total / SumToShape(Where(IsIgnored(node), ScalarLike(losses, 0), weights), {});
}

Values LowerSoftmaxCrossEntropyLoss(NodeContext& node) {
  const Value loss =
      Reduce(node, CrossEntropy(ClassesLast(node), node.In(1), 0, IgnoredLabel(node)));
  if (!node.Wants(1)) return {loss};
  return {loss, LogSoftmax(node.In(0), 1)};
}

Values LowerNegativeLogLikelihoodLoss(NodeContext& node) {
  const Value scores = ClassesLast(node);
  const Shape shape = node.In(1).shape();
  const Value labels = Reshape(UsableLabels(node), Joined(shape, {1}));
  const Value losses = -Reshape(GatherElements(scores, labels, -1), shape);
  return {Reduce(node, Where(IsIgnored(node), ScalarLike(scores, 0), losses))};
}

}  // namespace

void AddLossLowerings(LoweringTable& table) {
  table["NegativeLogLikelihoodLoss"] = {LowerNegativeLogLikelihoodLoss};
  table["SoftmaxCrossEntropyLoss"] = {LowerSoftmaxCrossEntropyLoss};
}

}  // namespace partita::frontend
