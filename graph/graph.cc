#include "graph/graph.h"

#include <fmt/ranges.h>

#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/topological_sort.hpp>

namespace partita {
namespace {

std::vector<NodeId> TopologicalOrder(const Graph& graph) {
  // Edges point at producers, so the search finishes each node just after what it reads.
  boost::adjacency_list<> needs(graph.nodes.size());
  for (NodeId n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const TensorId input : graph.nodes[n].inputs) {
      const NodeId producer = graph.tensors[input].producer;
      if (producer != kNone) boost::add_edge(n, producer, needs);
    }
  }
  std::vector<NodeId> order;
  try {
    boost::topological_sort(needs, std::back_inserter(order));
  } catch (const boost::not_a_dag&) {
    throw InputError("the graph has a cycle");
  }
  return order;
}

std::string Mention(const Graph& graph, TensorId id) {
  const Tensor& tensor = graph.tensors[id];
  if (tensor.kind != TensorKind::kConstant) return tensor.name;
  if (tensor.value.size() == 1) return fmt::format("{:g}", tensor.value.ToDoubles()[0]);
  return "constant" + ToString(tensor.shape);
}

}  // namespace

std::vector<TensorId> Graph::TensorsOfKind(TensorKind kind) const {
  std::vector<TensorId> found;
  for (TensorId t = 0; t < std::ssize(tensors); ++t) {
    if (tensors[t].kind == kind) found.push_back(t);
  }
  return found;
}

std::vector<std::vector<NodeId>> Readers(const Graph& graph) {
  std::vector<std::vector<NodeId>> readers(graph.tensors.size());
  for (NodeId n = 0; n < std::ssize(graph.nodes); ++n) {
    for (const TensorId input : graph.nodes[n].inputs) readers[input].push_back(n);
  }
  return readers;
}

Graph Pruned(const Graph& graph) {
  const std::vector<NodeId> order = TopologicalOrder(graph);
  std::vector<bool> tensor_needed(graph.tensors.size());
  std::vector<bool> node_needed(graph.nodes.size());
  const auto need = [&](TensorId t) {
    tensor_needed[t] = true;
    if (graph.tensors[t].producer != kNone) node_needed[graph.tensors[t].producer] = true;
  };
  for (const TensorId output : graph.outputs) need(output);
  for (const StateUpdate& update : graph.updates) need(update.value);
  for (auto n = order.rbegin(); n != order.rend(); ++n) {
    if (!node_needed[*n]) continue;
    for (const TensorId input : graph.nodes[*n].inputs) need(input);
    for (const TensorId output : graph.nodes[*n].outputs) need(output);
  }

  Graph result;
  std::vector<TensorId> renamed(graph.tensors.size(), kNone);
  for (TensorId t = 0; t < std::ssize(graph.tensors); ++t) {
    const TensorKind kind = graph.tensors[t].kind;
    if (tensor_needed[t] || kind == TensorKind::kInput || kind == TensorKind::kParameter) {
      renamed[t] = result.tensors.size();
      result.tensors.push_back(graph.tensors[t]);
    }
  }
  for (const NodeId n : order) {
    if (!node_needed[n]) continue;
    Node& node = result.nodes.emplace_back(graph.nodes[n]);
    for (TensorId& input : node.inputs) input = renamed[input];
    for (TensorId& output : node.outputs) {
      output = renamed[output];
      result.tensors[output].producer = result.nodes.size() - 1;
    }
  }
  for (const TensorId output : graph.outputs) result.outputs.push_back(renamed[output]);
  for (const StateUpdate& update : graph.updates) {
    result.updates.push_back({renamed[update.parameter], renamed[update.value]});
  }
  return result;
}

std::string ToString(const Graph& graph) {
  std::string text;
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.kind != TensorKind::kInput && tensor.kind != TensorKind::kParameter) continue;
    const char* role = tensor.kind == TensorKind::kInput ? "input"
                       : tensor.trainable                ? "trained"
                                                         : "fixed";
    text += fmt::format("{} {}: {}\n", role, tensor.name, ToString(tensor.type()));
  }
  for (const Node& node : graph.nodes) {
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    for (const TensorId input : node.inputs) inputs.push_back(Mention(graph, input));
    for (const TensorId output : node.outputs) {
      const Tensor& tensor = graph.tensors[output];
      outputs.push_back(fmt::format("{}: {}", tensor.name, ToString(tensor.type())));
    }
    const std::string attributes = node.attributes.ToString();
    text += fmt::format("{} = {}({}){}{}\n", fmt::join(outputs, ", "), node.op,
                        fmt::join(inputs, ", "), attributes.empty() ? "" : " ", attributes);
  }
  for (const StateUpdate& update : graph.updates) {
    text += fmt::format("update {} to {}\n", Mention(graph, update.parameter),
                        Mention(graph, update.value));
  }
  for (const TensorId output : graph.outputs) {
    text += fmt::format("output {}\n", Mention(graph, output));
  }
  return text;
}

}  // namespace partita
