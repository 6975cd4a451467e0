#include "ops_info/step/channels_last.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string_view>
#include <utility>

#include "ops_info/builder.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/scalar_functions.h"
#include "ops_info/step/leaves.h"

namespace partita {
namespace {

using Permutation = std::vector<int64_t>;

Shape Permuted(const Shape& values, const Permutation& order) {
  Shape result;
  for (const int64_t axis : order) result.push_back(values[axis]);
  return result;
}

bool IsAmong(std::string_view op, std::initializer_list<std::string_view> ops) {
  return std::ranges::count(ops, op) > 0;
}

bool MakesImage(const Graph& graph, const Node& node) {
  return IsAmong(node.op, {"BatchNorm", "Conv", "ConvGradInput", "MaxPool", "SumPool"}) &&
         graph.tensors[node.outputs[0]].shape.size() > 2;
}

// How many of a node's first inputs may come in any order of axes, if they agree in it.
size_t ReorderableInputs(const Graph& graph, const Node& node) {
  if (ScalarOpNamed(node.op) || IsAmong(node.op, {"Cast", "Concat", "StopGradient", "Where"})) {
    return node.inputs.size();
  }
  if (node.op == "Gather") return graph.tensors[node.inputs[1]].shape.size() == 1 ? 1 : 0;
  return IsAmong(node.op, {"CumSum", "Dropout", "ReduceMax", "ReduceMin", "ReduceSum", "Slice",
                           "Softmax", "Split", "Unslice"});
}

Attributes WithAxesMoved(Attributes attributes, const Permutation& order) {
  if (attributes.Has("axis")) attributes.Set("axis", order[attributes.Int("axis")]);
  if (attributes.Has("axes")) {
    Shape axes = Permuted(order, attributes.Ints("axes"));
    std::ranges::sort(axes);
    attributes.Set("axes", axes);
  }
  return attributes;
}

// Rebuilds a graph, putting off each Transpose until an operator needs its result.
class Rebuilder {
 public:
  explicit Rebuilder(const Graph& graph) : graph_(graph), builder_(LeavesOf(graph)) {
    for (TensorId t = 0; t < std::ssize(graph.tensors); ++t) {
      held_.push_back({builder_.ValueOf(t), Ascending(graph.tensors[t].shape.size())});
    }
  }

  Graph Run() {
    for (const Node& node : graph_.nodes) Add(node);
    for (const TensorId output : graph_.outputs) builder_.Output(Plain(output));
    for (const auto& [parameter, value] : graph_.updates) {
      builder_.Update(Plain(parameter), Plain(value));
    }
    return Pruned(builder_.graph());
  }

 private:
  // A tensor of the old graph is Transpose(stored, order).
  struct Held {
    Value stored;
    Permutation order;
    bool is_image = false;  // Its readers had best follow that order.
  };

  void Add(Node node) {
    if (node.op == "Transpose") {
      Held& held = held_[node.outputs[0]] = held_[node.inputs[0]];
      held.order = Permuted(held.order, node.attributes.Ints("perm"));
      return;
    }
    const size_t reorderable = ReorderableInputs(graph_, node);
    const Held* leader = LeaderOf(node, reorderable);
    std::vector<Value> inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const TensorId t = node.inputs[i];
      inputs.push_back(leader != nullptr && i < reorderable ? StoredAs(t, leader->order)
                                                            : Plain(t));
    }
    if (leader != nullptr) node.attributes = WithAxesMoved(node.attributes, leader->order);
    const std::vector<Value> outputs = builder_.ApplyLike(node, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      held_[node.outputs[i]] = leader != nullptr ? Held{outputs[i], leader->order, true}
                                                 : Held{outputs[i], Ascending(outputs[i].rank()),
                                                        MakesImage(graph_, node)};
    }
  }

  // The largest image among the first inputs, or null.
  const Held* LeaderOf(const Node& node, size_t count) const {
    const Held* leader = nullptr;
    int64_t most = -1;
    for (const TensorId t : node.inputs | std::views::take(count)) {
      const Shape& shape = graph_.tensors[t].shape;
      if (held_[t].is_image && shape.size() == graph_.tensors[node.outputs[0]].shape.size() &&
          NumElements(shape) > most) {
        leader = &held_[t];
        most = NumElements(shape);
      }
    }
    return leader;
  }

  Value Plain(TensorId t) { return StoredAs(t, Ascending(held_[t].order.size())); }

  // The value whose Transpose by `order` is `t`, with leading dimensions of 1 if it lacks any.
  Value StoredAs(TensorId t, const Permutation& order) {
    const Held& held = held_[t];
    const int64_t added = order.size() - held.order.size();
    Shape shape = held.stored.shape();
    if (added > 0 && NumElements(shape) == 1) return held.stored;
    shape.insert(shape.begin(), added, 1);
    Permutation move(order.size());
    for (int64_t d = 0; d < std::ssize(order); ++d) {
      move[order[d]] = d < added ? d : added + held.order[d - added];
    }
    Value& moved = moved_[{held.stored.id(), move}];
    if (moved) return moved;
    const GraphBuilder::Scope scope(builder_, held.stored.tensor().name);
    Permutation long_axes = move;
    std::erase_if(long_axes, [&](int64_t axis) { return shape[axis] == 1; });
    return moved = std::ranges::is_sorted(long_axes) ? Reshape(held.stored, Permuted(shape, move))
                                                     : Transpose(Reshape(held.stored, shape), move);
  }

  const Graph& graph_;
  GraphBuilder builder_;
  std::vector<Held> held_;
  std::map<std::pair<TensorId, Permutation>, Value> moved_;
};

}  // namespace

Graph KeepChannelsLast(const Graph& graph) {
  const auto makes_image = [&](const Node& node) { return MakesImage(graph, node); };
  return std::ranges::any_of(graph.nodes, makes_image) ? Rebuilder(graph).Run() : graph;
}

}  // namespace partita
