#include "ops_info/step/class_axis.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "ops_info/op_info.h"
#include "ops_info/step/lineage.h"

namespace partita {
namespace {

using Axes = std::set<int>;

// The axis, if `sum` is the sum of `terms` along just one.
std::optional<int> AxisOfSum(const Graph& graph, TensorId sum, TensorId terms) {
  const Node* node = ProducerAmong(graph, Behind(graph, sum, {"Reshape"}), {"ReduceSum"});
  if (node == nullptr || node->inputs[0] != terms || node->attributes.Ints("axes").size() != 1)
    return std::nullopt;
  return node->attributes.Ints("axes")[0];
}

// The axis, if the node is x - log(sum(exp(x))).
std::optional<int> AxisOfLogSoftmax(const Graph& graph, const Node& node) {
  const Node* log = node.op == "Sub" ? ProducerAmong(graph, node.inputs[1], {"Log"}) : nullptr;
  const Node* sum = log != nullptr ? ProducerAmong(graph, log->inputs[0], {"ReduceSum"}) : nullptr;
  const Node* exp = sum != nullptr ? ProducerAmong(graph, sum->inputs[0], {"Exp"}) : nullptr;
  if (exp == nullptr || exp->inputs[0] != node.inputs[0]) return std::nullopt;
  return AxisOfSum(graph, log->inputs[0], exp->outputs[0]);
}

bool Shares(const Signature::Dim& a, const Signature::Dim& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

// Follows the output's axes back to the last Softmax, or the last layer with weights.
class AxisTracer {
 public:
  AxisTracer(const Graph& graph, bool has_probabilities)
      : graph_(graph), lineage_(LineageOf(graph)), has_probabilities_(has_probabilities) {}

  // The axes that this layer's units lie along; none if the graph does not show.
  Axes Run() {
    const Shape& shape = graph_.tensors[graph_.outputs[0]].shape;
    std::vector<Axes>& of_output = AxesOf(graph_.outputs[0]);
    for (int axis = 1; axis < std::ssize(shape); ++axis) of_output[axis] = {axis};
    for (const Node& node : graph_.nodes | std::views::reverse) {
      if (std::ranges::none_of(node.outputs, [&](TensorId t) { return axes_.contains(t); }))
        continue;
      if (Axes axes = NormalizedAxes(node); !axes.empty()) return axes;
      const Signature signature = InfoOf(node.op).Factors(TypesOf(graph_, node));
      if (const std::vector<int> dims = UnitDims(node, signature); !dims.empty())
        return AxesOfUnits(node.outputs[0], dims, shape);
      Follow(node, signature);
    }
    return {};
  }

 private:
  // For each of a tensor's dimensions, the output's axes that it becomes.
  std::vector<Axes>& AxesOf(TensorId t) {
    return axes_.try_emplace(t, graph_.tensors[t].shape.size()).first->second;
  }

  Axes NormalizedAxes(const Node& node) {
    // Past a product or sum of activations, a Softmax is a gate.
    if (has_forked_ && !has_probabilities_) return {};
    const std::optional<Normalized> softmax = LogitsBehind(graph_, node);
    const std::optional<int> axis = softmax ? softmax->axis : AxisOfLogSoftmax(graph_, node);
    return axis ? AxesOf(node.outputs[0])[*axis] : Axes();
  }

  // The output's dimensions that only the weights have, if the node is a layer.
  std::vector<int> UnitDims(const Node& node, const Signature& signature) const {
    if (node.inputs.size() != 2) return {};
    const int data = lineage_[node.inputs[0]].has_data ? 0 : 1;
    const Lineage weights = lineage_[node.inputs[1 - data]];
    if (!weights.has_parameter || weights.has_data) return {};
    const Signature::Operand& output = signature.outputs[0];
    if (node.op == "Conv" || node.op == "ConvGradInput")
      return {static_cast<int>(output.size()) - 1};
    if (node.op != "MatMul" && node.op != "Gather") return {};
    std::vector<int> dims;
    for (int d = 0; d < std::ssize(output); ++d) {
      const auto is_shared = [&](const Signature::Dim& dim) { return Shares(dim, output[d]); };
      if (std::ranges::none_of(signature.inputs[data], is_shared)) dims.push_back(d);
    }
    return dims;
  }

  Axes AxesOfUnits(TensorId t, const std::vector<int>& dims, const Shape& output) {
    Axes found;
    int64_t units = 1;
    for (const int d : dims) {
      found.insert(AxesOf(t)[d].begin(), AxesOf(t)[d].end());
      units *= graph_.tensors[t].shape[d];
    }
    // DepthToSpace spreads some of the units over axes that the input has too.
    for (int d = 0; d < std::ssize(AxesOf(t)); ++d) {
      if (std::ranges::count(dims, d) > 0) continue;
      for (const int axis : AxesOf(t)[d]) found.erase(axis);
    }
    if (units > 1) return found;
    const auto single = std::ranges::find(output.begin() + 1, output.end(), 1);
    return single == output.end() ? Axes() : Axes{static_cast<int>(single - output.begin())};
  }

  void Follow(const Node& node, const Signature& signature) {
    const auto has_data = [&](TensorId t) { return lineage_[t].has_data; };
    has_forked_ |= std::ranges::count_if(node.inputs, has_data) > 1;
    const bool keeps_places = node.op == "Concat" || node.op == "Slice" || node.op == "Split";
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!has_data(node.inputs[i]) || !IsFloat(graph_.tensors[node.inputs[i]].dtype)) continue;
      for (size_t o = 0; o < node.outputs.size(); ++o) {
        const std::vector<Axes> later = AxesOf(node.outputs[o]);
        std::vector<Axes>& earlier = AxesOf(node.inputs[i]);
        for (size_t d = 0; d < earlier.size(); ++d) {
          for (size_t e = 0; e < later.size(); ++e) {
            if (keeps_places ? d == e : Shares(signature.inputs[i][d], signature.outputs[o][e]))
              earlier[d].insert(later[e].begin(), later[e].end());
          }
        }
      }
    }
  }

  const Graph& graph_;
  const std::vector<Lineage> lineage_;
  const bool has_probabilities_;
  bool has_forked_ = false;
  std::map<TensorId, std::vector<Axes>> axes_;
};

// Of one row, without its dimensions of 1, which do not count in data.
Shape RowWithout(Shape shape, int axis) {
  shape[0] = shape[axis] = 1;
  std::erase(shape, 1);
  return shape;
}

}  // namespace

std::optional<Normalized> LogitsBehind(const Graph& graph, const Node& node) {
  if (node.op == "Softmax")
    return Normalized{node.inputs[0], static_cast<int>(node.attributes.Int("axis"))};
  if (node.op == "Exp") {
    const Node* inner = ProducerAmong(graph, node.inputs[0], {"Sub"});
    const std::optional<int> axis =
        inner != nullptr ? AxisOfLogSoftmax(graph, *inner) : std::nullopt;
    if (axis) return Normalized{node.inputs[0], *axis};
  }
  if (const Node* exp =
          node.op == "Div" ? ProducerAmong(graph, node.inputs[0], {"Exp"}) : nullptr) {
    const std::optional<int> axis = AxisOfSum(graph, node.inputs[1], node.inputs[0]);
    if (axis) return Normalized{exp->inputs[0], *axis};
  }
  return std::nullopt;
}

int ChooseClassAxis(const Graph& model, const ClassHints& hints, bool has_probabilities) {
  const Shape& shape = model.tensors[model.outputs[0]].shape;
  const int last = std::ssize(shape) - 1;
  if (hints.axis) {
    const int axis = *hints.axis < 0 ? *hints.axis + last + 1 : *hints.axis;
    if (axis >= 1 && axis <= last) return axis;
    throw InputError("`class-axis` is {}, but the first output is {}; name an axis from 1 to {}",
                     *hints.axis, ToString(shape), last);
  }
  if (last == 1) return last;
  const auto fits_labels = [&](int axis) {
    return hints.labels && !hints.labels->empty() &&
           RowWithout(shape, axis) == RowWithout(*hints.labels, 0);
  };
  Axes axes = AxisTracer(model, has_probabilities).Run();
  if (axes.empty()) {
    for (int axis = last; axis >= 1; --axis) {
      if (fits_labels(axis)) return axis;
    }
    return last;
  }
  if (std::ranges::any_of(axes, fits_labels)) {
    std::erase_if(axes, [&](int axis) { return !fits_labels(axis); });
  } else if (fits_labels(last) && shape[last] > 1) {
    return last;
  }
  const int chosen = *axes.rbegin();
  std::erase_if(axes,
                [&](int axis) { return RowWithout(shape, axis) != RowWithout(shape, chosen); });
  if (axes.size() == 1 || shape[chosen] == 1) return chosen;
  throw InputError(
      "the classes of the first output, {}, may lie along axis {}; say which, with `class-axis`",
      ToString(shape), fmt::join(axes, " or "));
}

}  // namespace partita
