#include "ops_info/step/update_kind.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/step/factoring.h"
#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

// Whether any shard of the node's inputs gives the same shard of its outputs.
bool WorksOnShards(const UpdateKind& kind, const Node& node, const NodeFactors& factors) {
  const auto extent = &FactoredType::Factor::extent;
  const auto& wanted = kind.types[kind.updated[0]].factors;
  const NodeFactors::TensorMap& first = factors.outputs[0];
  const auto is_like_weight = [&](TensorId t, const NodeFactors::TensorMap& map) {
    return map == first && std::ranges::equal(kind.types[t].factors, wanted, {}, extent, extent);
  };
  if (first.size() != wanted.size() || std::ranges::count(first, kNone) > 0) return false;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const bool suits = kind.PartOf(node.inputs[i]) == UpdatePart::kCommon
                           ? std::ranges::count(factors.inputs[i], kNone) == factors.size()
                           : is_like_weight(node.inputs[i], factors.inputs[i]);
    if (!suits) return false;
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!is_like_weight(node.outputs[i], factors.outputs[i])) return false;
  }
  return std::ranges::count(kind.marked_whole, node.outputs[0]) == 0;
}

void AssignParts(const std::vector<NodeFactors>& factors, UpdateKind& kind) {
  const std::vector<Node>& nodes = kind.graph.nodes;
  for (size_t n = 0; n < nodes.size(); ++n) {
    UpdatePart part = UpdatePart::kCommon;
    for (const TensorId t : nodes[n].inputs) part = std::max(part, kind.PartOf(t));
    if (part == UpdatePart::kWhole) part = UpdatePart::kAfter;
    if (part != UpdatePart::kCommon && !WorksOnShards(kind, nodes[n], factors[n]))
      part = UpdatePart::kWhole;
    kind.parts.push_back(part);
  }
  // What lies between two whole nodes stays on their rank.
  for (NodeId n = std::ssize(nodes) - 1; n >= 0; --n) {
    for (const TensorId t : nodes[n].inputs) {
      if (kind.parts[n] == UpdatePart::kWhole && kind.PartOf(t) == UpdatePart::kAfter)
        kind.parts[kind.graph.tensors[t].producer] = UpdatePart::kWhole;
    }
  }
}

// What only the last part reads is made there, so that it need not be stored meanwhile.
void PutOffUnneeded(UpdateKind& kind) {
  std::vector<bool> is_needed(kind.graph.tensors.size());
  for (const StateUpdate& update : kind.graph.updates) is_needed[update.value] = true;
  for (NodeId n = std::ssize(kind.parts) - 1; n >= 0; --n) {
    const Node& node = kind.graph.nodes[n];
    if (kind.parts[n] == UpdatePart::kBefore &&
        std::ranges::none_of(node.outputs, [&](TensorId t) { return is_needed[t]; })) {
      kind.parts[n] = UpdatePart::kAfter;
    }
    for (const TensorId t : node.inputs)
      is_needed[t] = is_needed[t] || kind.parts[n] != UpdatePart::kAfter;
  }
}

void FindTravellers(UpdateKind& kind) {
  std::set<TensorId> gathered, scattered;
  const auto note = [&](TensorId t, UpdatePart reader) {
    if (kind.PartOf(t) == UpdatePart::kBefore && reader == UpdatePart::kWhole) gathered.insert(t);
    if (kind.PartOf(t) == UpdatePart::kWhole && reader == UpdatePart::kAfter) scattered.insert(t);
  };
  for (size_t n = 0; n < kind.parts.size(); ++n) {
    for (const TensorId t : kind.graph.nodes[n].inputs) note(t, kind.parts[n]);
  }
  for (const StateUpdate& update : kind.graph.updates) note(update.value, UpdatePart::kAfter);
  kind.gathered.assign(gathered.begin(), gathered.end());
  kind.scattered.assign(scattered.begin(), scattered.end());
}

// One layout then serves every tensor of the whole part.
void FindStack(UpdateKind& kind) {
  const auto& factors = kind.types[kind.updated[0]].factors;
  kind.stack_factors = std::ranges::count_if(
      factors, [&](const FactoredType::Factor& factor) { return factor.dim < kind.stack_rank; });
  for (TensorId t = 0; t < std::ssize(kind.types); ++t) {
    if (kind.PartOf(t) != UpdatePart::kWhole) continue;
    for (int f = 0; f < kind.stack_factors; ++f)
      PARTITA_CHECK(kind.types[t].factors.at(f).extent == factors[f].extent);
  }
}

}  // namespace

Layout UpdateKind::StackLayout(Layout state, const Mesh& mesh) const {
  const FactoredType& type = types[updated[0]];
  std::vector<int> kept(type.factors.size(), kNone);
  std::iota(kept.begin(), kept.begin() + stack_factors, 0);
  Layout layout = state.Renamed(kept, Layout::kReplicated);
  for (int axis = 0; axis < mesh.axes() && stack_factors > 0; ++axis) {
    if (layout.At(axis) >= 0) continue;
    const auto bytes = [&](int f) { return LocalBytes(type, layout.With(axis, f), {mesh}); };
    layout = layout.With(axis, std::ranges::min(std::views::iota(0, stack_factors), {}, bytes));
  }
  return layout;
}

UpdatePart UpdateKind::PartOf(TensorId t) const {
  const Tensor& tensor = graph.tensors[t];
  if (tensor.producer != kNone) return parts[tensor.producer];
  return tensor.kind == TensorKind::kParameter || t == gradient ? UpdatePart::kBefore
                                                                : UpdatePart::kCommon;
}

OpTypes UpdateKind::LocalTypes(NodeId n, Layout layout, const Site& site) const {
  const Node& node = graph.nodes[n];
  OpTypes local = TypesOf(graph, node);
  for (const auto& [tensors, operands] :
       {std::tie(node.inputs, local.inputs), std::tie(node.outputs, local.outputs)}) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (PartOf(tensors[i]) != UpdatePart::kCommon)
        operands[i] = LocalTypeOf(types[tensors[i]], layout, site);
    }
  }
  return local;
}

UpdateKind MakeUpdateKind(const FactoredType& type, DType precision, const ParameterGroup& group) {
  Shape shape(type.rank, 1);
  for (const FactoredType::Factor& factor : type.factors) shape[factor.dim] *= factor.extent;
  UpdateBuilder builder({type.dtype, shape}, precision, group);
  InfoOf(group.optimizer).WriteUpdate(builder);
  UpdateKind kind{std::move(builder).Finish(), group};
  const Graph& graph = kind.graph;
  kind.updated = graph.TensorsOfKind(TensorKind::kParameter);

  std::vector<std::pair<TensorId, FactoredType>> fixed = {{kind.gradient, type}};
  for (const TensorId t : kind.updated) fixed.emplace_back(t, type);
  Factoring factoring = FindFactors(graph, fixed);
  kind.types = std::move(factoring.tensors);
  AssignParts(factoring.nodes, kind);
  PutOffUnneeded(kind);
  FindTravellers(kind);
  FindStack(kind);

  kind.root.resize(graph.tensors.size());
  std::iota(kind.root.begin(), kind.root.end(), 0);
  kind.last_reader.resize(graph.tensors.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    const OpInfo& info = InfoOf(node.op);
    if (info.IsView()) kind.root[node.outputs[0]] = kind.root[node.inputs[0]];
    for (const TensorId t : node.inputs)
      kind.last_reader[kind.root[t]] = std::max(kind.last_reader[kind.root[t]], kind.parts[n]);
    if (kind.parts[n] == UpdatePart::kWhole)
      kind.whole_flops += info.WorkOf(TypesOf(graph, node)).flops;
  }
  return kind;
}

std::string ToString(const UpdateKind& kind) {
  const auto names = [&](const std::vector<TensorId>& tensors) {
    std::vector<std::string> all;
    for (const TensorId t : tensors) all.push_back(kind.graph.tensors[t].name);
    return fmt::to_string(fmt::join(all, ", "));
  };
  std::string text = ToString(kind.graph);
  if (kind.HasWholePart()) {
    text += fmt::format("{} gathers {} and scatters {}\n",
                        kind.IsStack() ? "for its part of the stack, each rank" : "one rank",
                        names(kind.gathered), names(kind.scattered));
  }
  return text;
}

}  // namespace partita
