#include "frontend/passes/constants.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "frontend/passes/rules.h"
#include "graph/strided_copy.h"
#include "ops_info/op_info.h"

namespace partita::frontend {
namespace {

// Up to this size, folding is worth it even if the result is larger than its operands.
constexpr int64_t kSmallElements = int64_t{1} << 16;
// The reference is slow, so heavier work is left to the kernels.
constexpr double kMaxFlops = 0x1p29;

bool VariesAlong(const Array& array, int dim) {
  const int64_t extent = array.shape()[dim];
  const int64_t row = RowMajorStrides(array.shape())[dim] * SizeOf(array.dtype());
  for (int64_t block = 0; block < array.bytes(); block += row * extent) {
    const std::byte* first = array.data() + block;
    if (std::memcmp(first, first + row, row * (extent - 1)) != 0) return true;
  }
  return false;
}

bool IsAffordable(const Graph& graph, const Node& node) {
  return InfoOf(node.op).WorkOf(TypesOf(graph, node)).flops <= kMaxFlops;
}

std::vector<Array> EvaluateNode(const Graph& graph, const Node& node,
                                const std::vector<Array>& inputs) {
  if (InfoOf(node.op).IsView()) return {inputs[0].Reshaped(graph.tensors[node.outputs[0]].shape)};
  return EvaluateReference(WholeCall(node.op, TypesOf(graph, node)), inputs);
}

Replacement Fold(Rewriter& rewriter, const Site& site, int64_t max_elements) {
  // Storing a broadcast, or a reshaped one, would hide that its rows are independent.
  if (site.op == "Expand" || (site.op == "Reshape" && !IsConstant(site.inputs[0]))) return {};
  int64_t stored = 0;
  int64_t largest = 0;
  for (const Value& input : site.inputs) {
    const Value source = Unexpanded(input);
    if (!IsConstant(source)) return {};
    stored += SizeOf(source);
    largest = std::max(largest, SizeOf(input));
  }
  for (const Value& output : site.outputs) largest = std::max(largest, SizeOf(output));
  GraphBuilder& builder = site.outputs[0].builder();
  const Node node = builder.graph().nodes[site.id];
  if (largest > std::min(std::max(max_elements, 2 * stored), kMaxFoldedElements) ||
      !IsAffordable(builder.graph(), node) || !rewriter.SpendOnFolding(largest)) {
    return {};
  }
  std::vector<Array> inputs;
  for (const Value& input : site.inputs) {
    const std::optional<Array> array = EvaluateConstant(input, largest);
    if (!array) return {};
    inputs.push_back(*array);
  }
  Replacement constants;
  for (const Array& result : EvaluateNode(builder.graph(), node, inputs)) {
    constants.push_back(builder.Constant(result));
  }
  return constants;
}

}  // namespace

Array Compacted(const Array& array) {
  if (array.size() <= 1) return array;
  Shape shape = array.shape();
  for (int d = 0; d < std::ssize(shape); ++d) {
    if (!VariesAlong(array, d)) shape[d] = 1;
  }
  if (shape == array.shape()) return array;
  Array compact(array.dtype(), shape);
  const StridedCopy corner{.extents = shape,
                           .source_strides = RowMajorStrides(array.shape()),
                           .target_strides = RowMajorStrides(shape)};
  CopyOnHost(corner, SizeOf(array.dtype()), array.data(), compact.data());
  return compact;
}

std::optional<Array> EvaluateConstant(Value value, int64_t max_elements,
                                      const ParameterValues& parameters) {
  const Graph& graph = value.builder().graph();
  std::map<TensorId, Array> known;
  std::vector<NodeId> order;
  // Depth first. A tensor is pushed again, flagged, to be placed once its operands have been.
  std::vector<std::pair<TensorId, bool>> stack = {{value.id(), false}};
  std::set<NodeId> seen;
  int64_t total = 0;
  while (!stack.empty()) {
    const auto [id, operands_placed] = stack.back();
    stack.pop_back();
    const Tensor& tensor = graph.tensors[id];
    if (operands_placed) {
      order.push_back(tensor.producer);
    } else if (tensor.kind == TensorKind::kConstant) {
      known[id] = tensor.value;
    } else if (NumElements(tensor.shape) > max_elements) {
      return std::nullopt;
    } else if (tensor.producer == kNone) {
      const bool may_ask = tensor.kind == TensorKind::kParameter && parameters;
      const std::optional<Array> fixed = may_ask ? parameters(tensor) : std::nullopt;
      if (!fixed) return std::nullopt;
      known[id] = *fixed;
    } else if (seen.insert(tensor.producer).second) {
      const Node& node = graph.nodes[tensor.producer];
      for (const TensorId output : node.outputs) total += NumElements(graph.tensors[output].shape);
      if (total > 16 * max_elements || !IsAffordable(graph, node)) return std::nullopt;
      stack.emplace_back(id, true);
      for (const TensorId input : node.inputs) stack.emplace_back(input, false);
    }
  }
  for (const NodeId id : order) {
    const Node& node = graph.nodes[id];
    std::vector<Array> inputs;
    inputs.reserve(node.inputs.size());
    for (const TensorId input : node.inputs) inputs.push_back(known.at(input));
    const std::vector<Array> outputs = EvaluateNode(graph, node, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) known[node.outputs[i]] = outputs[i];
  }
  return known.at(value.id());
}

Replacement FoldSmallConstants(Rewriter& rewriter, const Site& site) {
  return Fold(rewriter, site, kSmallElements);
}

Replacement FoldLargeConstants(Rewriter& rewriter, const Site& site) {
  return Fold(rewriter, site, kMaxFoldedElements);
}

Replacement FoldLongVectors(Rewriter& rewriter, const Site& site) {
  const int64_t size = SizeOf(site.outputs[0]);
  if (size <= kSmallElements || std::ranges::count(site.outputs[0].shape(), size) == 0) return {};
  return Fold(rewriter, site, size);
}

}  // namespace partita::frontend
