#include "api/session/index_uses.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {
namespace {

// The stack is the limit, and real graphs need a few steps.
constexpr int kMaxDepth = 200;

class UseFinder {
 public:
  UseFinder(const Graph& graph, const std::vector<std::vector<NodeId>>& readers)
      : graph_(graph), readers_(readers) {}

  IndexUse Of(TensorId t, int depth) {
    if (const auto known = uses_.find(t); known != uses_.end()) return known->second;
    IndexUse use;
    std::optional<int64_t> of_parts;
    for (const NodeId n : readers_[t]) {
      const Node& node = graph_.nodes[n];
      const OpInfo& info = InfoOf(node.op);
      const int input = std::ranges::find(node.inputs, t) - node.inputs.begin();
      if (const std::optional<int64_t> limit = info.IndexLimit(TypesOf(graph_, node), input))
        Add(DirectUse(node, t, *limit), use);
      if (depth == 0) continue;
      if (info.IsView()) {
        Add(Of(node.outputs[0], depth - 1), use);
      } else if (const std::optional<int64_t> replaced = ReplacedValue(node, t)) {
        IndexUse later = Of(node.outputs[0], depth - 1);
        later.ignored.insert(later.ignored.begin(), *replaced);
        later.is_looked_up = false;
        if (later.limit) Add(later, use);
      } else if (node.op == ops::kConcat || (info.SelectsFromFirstInput() && input == 0)) {
        for (const TensorId output : node.outputs) {
          IndexUse later = Of(output, depth - 1);
          of_parts = std::max(of_parts, std::exchange(later.limit, std::nullopt));
          later.is_shifted |= later.is_target && DropsFirstPosition(node);
          later.is_in_place = false;
          Add(later, use);
        }
      }
    }
    if (!use.limit) use.limit = of_parts;
    return uses_[t] = use;
  }

 private:
  static void Add(const IndexUse& more, IndexUse& use) {
    if (more.limit) use.limit = std::min(use.limit.value_or(*more.limit), *more.limit);
    for (const int64_t value : more.ignored) {
      if (std::ranges::count(use.ignored, value) == 0) use.ignored.push_back(value);
    }
    use.is_looked_up |= more.is_looked_up;
    use.is_target |= more.is_target;
    use.is_shifted |= more.is_shifted;
    use.is_in_place |= more.is_in_place;
  }

  static bool DropsFirstPosition(const Node& node) {
    return node.op == ops::kSlice && node.attributes.Int("axis") == 1 &&
           node.attributes.Int("start") == 1 && node.attributes.Int("step") == 1;
  }

  IndexUse DirectUse(const Node& node, TensorId t, int64_t limit) const {
    const bool is_cross_entropy = node.op == ops::kCrossEntropySums;
    const bool is_target = is_cross_entropy || node.op == ops::kGatherElements;
    IndexUse use{.limit = limit,
                 .is_looked_up = !is_cross_entropy,
                 .is_target = is_target,
                 .is_in_place = is_target};
    // CrossEntropy takes any label, and then masks the loss where it is the ignored one.
    for (const NodeId reader : is_cross_entropy ? readers_[t] : std::vector<NodeId>()) {
      const Node& other = graph_.nodes[reader];
      if (const std::optional<int64_t> value = ComparedValue(other, t); value && MasksLoss(other))
        use.ignored.push_back(*value);
    }
    return use;
  }

  bool MasksLoss(const Node& comparison) const {
    return std::ranges::any_of(readers_[comparison.outputs[0]], [&](NodeId n) {
      const Node& node = graph_.nodes[n];
      return node.op == ops::kWhere &&
             graph_.tensors[node.inputs[1]].kind == TensorKind::kConstant &&
             IsFloat(graph_.tensors[node.outputs[0]].dtype) &&
             graph_.tensors[node.inputs[2]].kind == TensorKind::kComputed;
    });
  }

  // c, if the node is t == c.
  std::optional<int64_t> ComparedValue(const Node& node, TensorId t) const {
    if (node.op != NameOf(ScalarOp::kEqual) || std::ranges::count(node.inputs, t) != 1)
      return std::nullopt;
    const Array& other = graph_.tensors[node.inputs[node.inputs[0] == t ? 1 : 0]].value;
    return other.size() == 1 ? std::optional(other.ToInts()[0]) : std::nullopt;
  }

  // c, if the node gives t with something else wherever it is c.
  std::optional<int64_t> ReplacedValue(const Node& node, TensorId t) const {
    if (node.op != ops::kWhere || node.inputs[2] != t) return std::nullopt;
    const NodeId condition = graph_.tensors[node.inputs[0]].producer;
    return condition == kNone ? std::nullopt : ComparedValue(graph_.nodes[condition], t);
  }

  const Graph& graph_;
  const std::vector<std::vector<NodeId>>& readers_;
  std::map<TensorId, IndexUse> uses_;
};

}  // namespace

IndexUse UseOfIndices(const Graph& graph, const std::vector<std::vector<NodeId>>& readers,
                      TensorId t) {
  IndexUse use = UseFinder(graph, readers).Of(t, kMaxDepth);
  if (use.is_looked_up) use.ignored.clear();
  return use;
}

}  // namespace partita
