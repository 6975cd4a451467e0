#include "frontend/converted/build_graph.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "frontend/hf/token_shape.h"
#include "frontend/onnx/lower_graph.h"
#include "frontend/passes/masks.h"
#include "frontend/passes/optimize.h"
#include "frontend/passes/parameter_roles.h"
#include "frontend/passes/rules.h"
#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/step/full_precision.h"

namespace partita::converted {
namespace {

TensorId InputNamed(const Graph& graph, const char* name) {
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kInput)) {
    if (graph.tensors[t].name == name) return t;
  }
  return kNone;
}

// For each tensor, whether it is or is computed from a source.
std::vector<bool> MadeFrom(const Graph& graph,
                           const std::function<bool(const Tensor&)>& is_source) {
  std::vector<bool> made;
  for (const Tensor& tensor : graph.tensors) made.push_back(is_source(tensor));
  for (const Node& node : graph.nodes) {
    const bool any = std::ranges::any_of(node.inputs, [&](TensorId t) -> bool { return made[t]; });
    for (const TensorId t : node.outputs) made[t] = any;
  }
  return made;
}

Value AddParameter(GraphBuilder& builder, const ParameterNote& note) {
  const Value parameter = builder.Parameter(note.name, note.shape, note.trained);
  if (IsFloat(note.dtype)) return parameter;
  // Parameters are floats, and 16 bits would not hold a table's integers.
  return builder.Apply(ops::kCast, {parameter},
                       {{"to", static_cast<int64_t>(note.dtype)}, {kFullPrecision, 1}});
}

// The positions are an input here even where each row is one document, as the angles of a rotary
// embedding are known by them.
Graph Lower(const GraphFile& file, const Shape& tokens, const ModelOptions& options) {
  GraphBuilder builder;
  std::vector<frontend::Rule> rules = frontend::SimplifyingRules();
  rules.insert(rules.end(), {frontend::RecognizeRotary, frontend::RecognizeTurnedHalves,
                             frontend::RecognizeTurnedPairs, frontend::RecognizeRotaryAngles,
                             frontend::RecognizeUnitNorms});
  frontend::Rewriter rewriter(builder, rules);
  frontend::LoweringState state{builder, rewriter, options};
  state.tokens = tokens;

  std::map<std::string, Value> leaves;
  leaves[hf::kTokensInput] = builder.Input(hf::kTokensInput, DType::kInt64, tokens);
  const Shape positions = {options.documents ? tokens[0] : 1, tokens[1]};
  leaves[kPositionsInput] =
      Expand(builder.Input(kPositionsInput, DType::kInt64, positions), tokens);
  if (options.documents)
    state.document_starts = builder.Input(kDocumentStartsInput, DType::kInt64, tokens);
  leaves[kDocumentStartsInput] =
      options.documents ? state.document_starts : Full(builder, tokens, 0, DType::kInt64);
  for (const ParameterNote& note : file.parameters) leaves[note.name] = AddParameter(builder, note);
  for (auto& [name, value] : leaves) value = rewriter.Settled(value);
  // The graph may compute values of these names itself.
  for (const char* name : {kPositionsInput, kDocumentStartsInput}) {
    if (std::ranges::count(file.onnx.inputs, name, &DeclaredInput::name) == 0) leaves.erase(name);
  }

  const Value logits = frontend::LowerGraph(file.onnx.graph, leaves, state)[0];
  if (!IsFloat(logits.dtype()) || logits.rank() != 3 || frontend::DimsOf(logits, 0, 2) != tokens) {
    throw InputError("its output is {}, which are not logits for tokens of shape {}",
                     ToString(logits.tensor().type()), ToString(tokens));
  }
  builder.Output(logits);
  return rewriter.Finish();
}

void FixPositions(Graph& graph) {
  Tensor& positions = graph.tensors[InputNamed(graph, kPositionsInput)];
  positions.kind = TensorKind::kConstant;
  positions.value = Array::FromInts(positions.shape, Ascending(positions.shape[1]));
}

// Attention that the model wrote out has its masks in its bias, whose size is quadratic.
void TakeOverMasks(Value starts, int64_t length, AttentionOptions& options) {
  const frontend::PlaceMask places = frontend::AsPlaceMask(options.bias, length);
  if (!options.causal && !places.causal) return;
  options.causal = true;
  options.bias = places.bias;
  if (places.has_documents && !options.document_starts) options.document_starts = starts;
  if (places.window > 0)
    options.window = options.window > 0 ? std::min(options.window, places.window) : places.window;
}

Graph WithMasksAsSettings(Graph graph) {
  const TensorId starts_id = InputNamed(graph, kDocumentStartsInput);
  const NodeId end = graph.nodes.size();
  const std::vector<bool> knows_documents =
      MadeFrom(graph, [](const Tensor& tensor) { return tensor.name == kDocumentStartsInput; });
  GraphBuilder builder(std::move(graph));
  const Value starts = starts_id == kNone ? Value() : builder.ValueOf(starts_id);
  for (NodeId n = 0; n < end; ++n) {
    if (builder.graph().nodes[n].op != ops::kAttention) continue;
    const frontend::Site site = frontend::SiteOf(builder, n);
    const std::string name = builder.graph().nodes[n].name;
    const GraphBuilder::Scope scope(builder, name);
    AttentionOptions options = AttentionOptionsOf(site.attributes, site.inputs);
    if (starts && !options.document_starts &&
        !(options.bias && knows_documents[options.bias.id()])) {
      if (!options.causal && !(options.bias && frontend::HidesLaterKeys(options.bias))) {
        throw InputError(
            "'{}' would attend from one document to another, so rows may be neither packed nor "
            "padded; leave position_ids and attention_mask out of the data",
            name);
      }
      options.causal = true;
      options.document_starts = starts;
    }
    const int64_t length = site.inputs[0].dim(1);
    if (options.bias && length == site.inputs[1].dim(1)) TakeOverMasks(starts, length, options);
    Attention(site.inputs[0], site.inputs[1], site.inputs[2], options);
    std::vector<Node>& nodes = builder.graph().nodes;
    nodes[n].inputs = nodes.back().inputs;
    nodes[n].attributes = nodes.back().attributes;
  }
  return Pruned(builder.graph());
}

// Each node still has the name of the one in the file that it stands for. Products stay in 16 bits,
// as under PyTorch's autocast, and norms and attention are float32 inside.
void MarkWidened(const GraphFile& file, Graph& graph) {
  // A norm's scale, such as 1 + w, is rounded as a weight is, or it would widen the activations.
  std::vector<bool> is_scale(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kLayerNorm) is_scale[node.inputs[1]] = true;
  }
  for (Node& node : graph.nodes) {
    if (file.float32_nodes.contains(node.name) && !is_scale[node.outputs[0]] &&
        (frontend::IsElementwise(node.op) || node.op == "Softmax" || node.op == "LogSoftmax")) {
      node.attributes.Set(kFullPrecision, 1);
    }
  }
}

// A product of positions and frequencies is no layer, and 16 bits would lose the positions. Nor are
// the parameters rounded that transformers keeps in float32, unless a larger kernel takes them.
void MarkFullPrecision(const GraphFile& file, Graph& graph) {
  const std::vector<bool> is_learned = MadeFrom(graph, [](const Tensor& tensor) {
    return tensor.kind == TensorKind::kParameter || tensor.name == hf::kTokensInput;
  });
  std::vector<bool> is_wide(graph.tensors.size());
  const std::vector<TensorId> parameters = graph.TensorsOfKind(TensorKind::kParameter);
  for (size_t i = 0; i < parameters.size(); ++i)
    is_wide[parameters[i]] = file.parameters[i].never_half;
  for (Node& node : graph.nodes) {
    const bool is_product = node.op == ops::kMatMul;
    const bool selects = InfoOf(node.op).SelectsFromFirstInput();
    const bool reads_wide =
        std::ranges::any_of(node.inputs, [&](TensorId t) -> bool { return is_wide[t]; });
    if ((is_product && !is_learned[node.outputs[0]]) ||
        (reads_wide && (is_product || selects || frontend::IsElementwise(node.op)))) {
      node.attributes.Set(kFullPrecision, 1);
    }
    for (const TensorId t : node.outputs) is_wide[t] = selects && reads_wide;
  }
}

}  // namespace

Graph BuildGraph(const GraphFile& file, const Shape& tokens, const ModelOptions& options) {
  Graph graph = Lower(file, tokens, options);
  if (!options.documents) FixPositions(graph);
  graph = WithMasksAsSettings(frontend::Recognize(graph));
  MarkWidened(file, graph);
  graph = frontend::Optimize(std::move(graph), options.fuse_attention);
  MarkFullPrecision(file, graph);
  const std::vector<bool> reached = frontend::ReachedByGradient(graph, graph.outputs);
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kParameter))
    graph.tensors[t].trainable = graph.tensors[t].trainable && reached[t];
  return graph;
}

}  // namespace partita::converted
