#include "ops_info/step/logits.h"

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>
#include <string_view>
#include <utility>

#include "ops_info/ops/functions.h"
#include "ops_info/step/class_axis.h"
#include "ops_info/step/lineage.h"

namespace partita {
namespace {

// Whether a tensor is a mixture, a part or a resizing of probabilities.
class ProbabilityFinder {
 public:
  explicit ProbabilityFinder(const Graph& graph) : graph_(graph) {}

  bool Holds(TensorId t) { return KindOf(t, kMaxDepth) == Kind::kProbabilities; }

 private:
  // In this order, the largest among a node's inputs is its own.
  enum class Kind : uint8_t { kWeights, kProbabilities, kOther };
  static constexpr int kMaxDepth = 64;

  Kind KindOf(TensorId t, int depth) {
    if (const auto known = kinds_.find(t); known != kinds_.end()) return known->second;
    const Kind kind = Find(t, depth);
    return kinds_[t] = kind;
  }

  Kind Find(TensorId t, int depth) {
    const Tensor& tensor = graph_.tensors[t];
    if (tensor.kind == TensorKind::kConstant) {
      const auto is_negative = [](double value) { return value < 0; };
      return std::ranges::any_of(tensor.value.ToDoubles(), is_negative) ? Kind::kOther
                                                                        : Kind::kWeights;
    }
    const Node* node = ProducerAmong(
        graph_, t, {"Add",    "Cast",    "Concat", "Div",     "Dropout",   "Exp",       "Expand",
                    "Gather", "MatMul",  "Max",    "Min",     "Mul",       "ReduceSum", "Reshape",
                    "Slice",  "Softmax", "Split",  "SumPool", "Transpose", "Where"});
    if (node == nullptr || depth == 0) return Kind::kOther;
    if (LogitsBehind(graph_, *node)) return Kind::kProbabilities;
    if (node->op == "Exp") return Kind::kOther;
    Kind kind = Kind::kWeights;
    for (const TensorId input : node->inputs) {
      if (kind != Kind::kOther && IsFloat(graph_.tensors[input].dtype))
        kind = std::max(kind, KindOf(input, depth - 1));
    }
    return kind;
  }

  const Graph& graph_;
  std::map<TensorId, Kind> kinds_;
};

// The nodes that only rearrange a tensor on its way to the output, and the node before them.
struct Ending {
  std::vector<const Node*> moves;  // The last comes first.
  const Node* last = nullptr;
};

Ending EndingOf(const Graph& graph) {
  Ending ending;
  TensorId t = graph.outputs[0];
  while (const Node* move = ProducerAmong(graph, t, {"Identity", "Reshape", "Transpose"})) {
    ending.moves.push_back(move);
    t = move->inputs[0];
  }
  if (graph.tensors[t].producer != kNone) ending.last = &graph.nodes[graph.tensors[t].producer];
  return ending;
}

Value Rearranged(Value x, const Ending& ending) {
  for (const Node* move : ending.moves | std::views::reverse)
    x = x.builder().Apply(move->op, {x}, move->attributes);
  return x;
}

Value ClassesLast(Value x, int axis) {
  std::vector<int64_t> order = Ascending(x.rank());
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return Transpose(x, order);
}

}  // namespace

std::optional<Graph> WithLogitsFirst(const Graph& model, const ClassHints& hints) {
  // AddLoss says what is wrong with any other output.
  if (model.outputs.empty() || !IsFloat(model.tensors[model.outputs[0]].dtype)) return std::nullopt;
  const Shape shape = model.tensors[model.outputs[0]].shape;
  const int rank = shape.size();
  const Ending ending = EndingOf(model);
  const bool ends_in_sigmoid = ending.last != nullptr && ending.last->op == "Sigmoid";
  if (rank < (ends_in_sigmoid ? 1 : 2)) return std::nullopt;

  const bool has_probabilities = ProbabilityFinder(model).Holds(model.outputs[0]);
  const int axis = rank == 1 ? 1 : ChooseClassAxis(model, hints, has_probabilities);
  const bool is_binary = rank == 1 || shape[axis] == 1;
  if (ends_in_sigmoid && !is_binary) {
    throw InputError(
        "the first output, {}, ends in Sigmoid, so it holds a probability for each label, and "
        "cross-entropy would put a Softmax on top. For one class among several, take the Sigmoid "
        "off; for several labels, compute the loss in the model and pass `loss=model`, or pass "
        "`loss=mse`",
        ToString(shape));
  }
  if (axis == rank - 1 && !has_probabilities && !is_binary) return std::nullopt;

  GraphBuilder builder(model);
  const GraphBuilder::Scope scope(builder, "loss");
  const auto logarithm = [](Value p) {
    return Unary("Log", Binary("Max", p, ScalarLike(p, std::numeric_limits<float>::min())));
  };
  Value logits = builder.ValueOf(model.outputs[0]);
  if (ends_in_sigmoid) {
    logits = Rearranged(builder.ValueOf(ending.last->inputs[0]), ending);
  } else if (has_probabilities && is_binary) {
    const Value rest = ScalarLike(logits, 1) - logits;
    const Value of_one = logarithm(logits);
    logits = of_one - logarithm(rest);
  } else if (has_probabilities) {
    const std::optional<Normalized> source = LogitsBehind(model, *ending.last);
    const bool is_over_classes =
        source && model.tensors[source->logits].shape[source->axis] == shape[axis] && !hints.axis;
    logits =
        is_over_classes ? Rearranged(builder.ValueOf(source->logits), ending) : logarithm(logits);
  }
  logits = rank == 1 ? Reshape(logits, {shape[0], 1}) : ClassesLast(logits, axis);
  if (is_binary) logits = Unslice(logits, -1, 1, 2);
  builder.graph().outputs.insert(builder.graph().outputs.begin(), logits.id());
  return builder.graph();
}

}  // namespace partita
