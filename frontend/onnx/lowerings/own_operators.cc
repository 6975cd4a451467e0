// What stands for transformers' attention and routed experts in a converted graph.

#include <cmath>
#include <utility>

#include "frontend/onnx/lower_graph.h"
#include "frontend/onnx/lowerings/lowering.h"
#include "frontend/passes/optimize.h"
#include "ops_info/ops/experts.h"

namespace partita::frontend {
namespace {

constexpr double kMaxScores = 0x1p56;

// It takes [batch, heads, sequence, width], and gives [batch, sequence, heads, width].
Values LowerOwnAttention(NodeContext& node) {
  LoweringState& state = node.state();
  const auto operand = [&](int input) { return Transpose(node.In(input), {0, 2, 1, 3}); };
  const Value query = operand(0);
  const Value key = operand(1);
  const Value value = operand(2);
  const int64_t queries = SizeOf(query) / query.dim(3);
  if (static_cast<double>(queries) * key.dim(1) > kMaxScores) {
    throw InputError("attention over {} is past the limit of 2^56 scores; lower `seq`",
                     ToString(query.shape()));
  }
  const bool causal = node.Int("causal", 1) != 0;
  // The node's own starts, as of chunks, allow for the documents.
  Value starts = causal ? state.document_starts : Value();
  if (node.Has(5) && !IsScalar(node.In(5), 0)) starts = Expand(node.In(5), DimsOf(query, 0, 2));
  const double rate = state.options.dropout.value_or(node.Float("dropout", 0));
  if (!(rate >= 0 && rate < 1)) throw InputError("its dropout is {}; it must be in [0, 1)", rate);
  return {Attention(query, key, value,
                    {.scale = node.Float("scale", 1 / std::sqrt(query.dim(3))),
                     .causal = causal,
                     .bias = node.InOrNone(3),
                     .dropout = state.options.training ? rate : 0,
                     .dropout_stream = state.dropout_nodes++,
                     .window = node.Int("window", 0),
                     .document_starts = starts,
                     .cap = node.Float("cap", 0),
                     .sinks = node.InOrNone(4)})};
}

// As a graph of scalars, in which SiLU and GELU are one operator each.
Graph ActivationOf(const NodeContext& node, int64_t projections) {
  const auto found = node.node().graphs.find("activation");
  if (found == node.node().graphs.end() || std::ssize(found->second.inputs) != projections ||
      found->second.outputs.size() != 1) {
    throw InputError("it needs an activation with {} inputs and one output", projections);
  }
  GraphBuilder builder;
  Rewriter rewriter(builder, SimplifyingRules());
  LoweringState state{builder, rewriter, node.state().options};
  std::map<std::string, Value> leaves;
  for (const std::string& name : found->second.inputs)
    leaves[name] = builder.Input(name, DType::kFloat32, {});
  builder.Output(LowerGraph(found->second, leaves, state)[0]);
  return Optimize(rewriter.Finish());
}

// The same graph on other inputs, in their float type.
Value Replay(const Graph& graph, const Values& inputs) {
  GraphBuilder& builder = inputs[0].builder();
  const DType wide = inputs[0].dtype();
  Values values;
  auto next = inputs.begin();
  for (const Tensor& tensor : graph.tensors) {
    Value& value = values.emplace_back();
    if (tensor.kind == TensorKind::kInput) value = *next++;
    if (tensor.kind == TensorKind::kRandomKey) value = builder.RandomKey();
    if (tensor.kind == TensorKind::kConstant)
      value = builder.Constant(IsFloat(tensor.dtype) ? tensor.value.CastTo(wide) : tensor.value);
  }
  for (Node node : graph.nodes) {
    Values operands;
    for (const TensorId t : node.inputs) operands.push_back(values[t]);
    if (node.op == "Cast" && IsFloat(graph.tensors[node.outputs[0]].dtype))
      node.attributes.Set("to", static_cast<int64_t>(wide));
    const Values results = builder.ApplyLike(node, operands);
    for (size_t i = 0; i < results.size(); ++i) values[node.outputs[i]] = results[i];
  }
  return values[graph.outputs[0]];
}

Values LowerExperts(NodeContext& node) {
  const ExpertWeights weights{node.InOfRank(3, 4), node.In(4), node.InOrNone(5), node.InOrNone(6)};
  const Graph activation = ActivationOf(node, weights.up.dim(1));
  // transformers joins the rows of a batch, but the balancing loss is taken for each.
  const Shape& tokens = node.state().tokens;
  const auto by_row = [&](int input) {
    const Value x = node.InOfRank(input, 2);
    const bool has_all = !tokens.empty() && SizeOf(x) == NumElements(tokens) * x.dim(-1);
    return has_all ? Reshape(x, Joined(tokens, {x.dim(-1)})) : x;
  };
  const Value x = by_row(0);
  const Value ids = by_row(1);
  const Value result = Experts(x, ids, by_row(2), weights, [&](const Values& projections) {
    return Replay(activation, projections);
  });
  return {Reshape(result, node.In(0).shape())};
}

}  // namespace

void AddOwnLowerings(LoweringTable& table) {
  table["partita.Attention"] = {LowerOwnAttention};
  table["partita.Experts"] = {LowerExperts};
}

}  // namespace partita::frontend
