#include "frontend/onnx/lower_graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "frontend/onnx/size_limits.h"
#include "ops_info/op_info.h"

namespace partita::frontend {
namespace {

// Lowering makes a few primitives of each node.
constexpr int64_t kMaxTensors = 4 * kMaxOnnxNodes;
constexpr int64_t kMaxIterations = 10'000;
constexpr int64_t kMaxConstantBytes = int64_t{1} << 32;

LoweringTable MakeTable() {
  LoweringTable table;
  for (const auto add :
       {AddAttentionLowerings, AddConstantLowerings, AddCuttingLowerings, AddElementwiseLowerings,
        AddIndexingLowerings, AddLossLowerings, AddNormLowerings, AddOwnLowerings,
        AddProductLowerings, AddReductionLowerings, AddResizeLowerings, AddScanLowerings,
        AddSequenceLowerings, AddShapeLowerings, AddWindowLowerings}) {
    add(table);
  }
  // These only pass values on, so GraphLowerer sees to them.
  table["Identity"] = table["If"] = table["Loop"] = {.since = 1};
  return table;
}

const LoweringTable& Table() {
  static const LoweringTable table = MakeTable();
  return table;
}

struct Unsupported {
  std::set<std::string> unknown;
  std::set<std::string> misdated;
};

void FindUnsupported(const OnnxGraph& graph, Unsupported& found) {
  for (const OnnxNode& node : graph.nodes) {
    const auto entry = Table().find(node.op);
    if (entry == Table().end()) {
      found.unknown.insert(node.op);
    } else if (node.definition == 0 || (node.outdated && node.definition < entry->second.since)) {
      found.misdated.insert(node.op);
    }
    for (const auto& [name, inner] : node.graphs) FindUnsupported(inner, found);
  }
}

// Such as "encoder.layer.0.attention/linear_3", or "layer1/conv/Conv" from the older exporter.
std::string OriginOf(const OnnxNode& node) {
  std::string_view name = node.name;
  for (const std::string_view prefix : {"node_", "/"}) {
    if (name.starts_with(prefix) && name != prefix) name.remove_prefix(prefix.size());
  }
  const std::string module = node.module.value_or("");
  return module.empty() ? std::string(name) : fmt::format("{}/{}", module, name);
}

// The builder starts its messages with a primitive's interim name, such as "Add_17: ".
std::string_view Reason(const InputError& error) {
  const std::string_view text = error.what();
  const size_t colon = text.find(": ");
  const std::string op(text.substr(0, std::min(colon, text.find('_'))));
  const bool is_named = colon != text.npos && std::ranges::binary_search(RegisteredOps(), op);
  return is_named ? text.substr(colon + 2) : text;
}

class GraphLowerer {
 public:
  // The body of an If or a Loop also sees the names of the graph around it.
  GraphLowerer(LoweringState& state, GraphLowerer* outer) : state_(state), outer_(outer) {}

  void Define(const std::string& name, OnnxValue value) {
    if (!values_.emplace(name, std::move(value)).second) {
      throw InputError("'{}' is defined twice", name);
    }
  }

  std::vector<OnnxValue> Lower(const OnnxGraph& graph) {
    for (const OnnxTensor& tensor : graph.initializers) initializers_[tensor.stored.name] = &tensor;
    for (const OnnxNode& node : graph.nodes) {
      try {
        std::vector<OnnxValue> outputs = LowerNode(node);
        for (size_t i = 0; i < node.outputs.size(); ++i) {
          if (node.outputs[i].empty()) continue;
          if (i >= outputs.size()) throw InputError("its output {} is not supported", i);
          Define(node.outputs[i], std::move(outputs[i]));
        }
      } catch (const InputError& error) {
        throw InputError("node '{}' ({}): {}", node.name, node.op, Reason(error));
      }
    }
    return LookUpAll(graph.outputs);
  }

 private:
  OnnxValue LookUp(const std::string& name) {
    if (name.empty()) return {};
    if (const auto known = values_.find(name); known != values_.end()) return known->second;
    if (const auto stored = initializers_.find(name); stored != initializers_.end()) {
      const Value constant = state_.builder.Constant(stored->second->ReadWhole());
      // A Loop reads those of its body again in each iteration.
      if (outer_ != nullptr) CountConstant(constant.tensor());
      return values_[name] = {{state_.rewriter.Settled(constant)}};
    }
    if (outer_ == nullptr) throw InputError("'{}' is read, but nothing before defines it", name);
    return outer_->LookUp(name);
  }

  std::vector<OnnxValue> LookUpAll(const std::vector<std::string>& names) {
    std::vector<OnnxValue> values;
    values.reserve(names.size());
    for (const std::string& name : names) values.push_back(LookUp(name));
    return values;
  }

  std::vector<OnnxValue> LowerNode(const OnnxNode& node) {
    state_.rewriter.set_origin(OriginOf(node));
    CountStep();
    std::vector<OnnxValue> inputs = LookUpAll(node.inputs);
    if (node.op == "Loop") return Unroll(node, inputs);
    if (node.op == "Identity") {
      for (Value& tensor : inputs[0].tensors) {
        if (node.attributes.Has(kStopsGradient) && IsFloat(tensor.dtype()))
          tensor = state_.rewriter.Settled(StopGradient(tensor));
      }
      return inputs;
    }
    if (node.op == "If") {
      const char* branch = IsTrue(inputs[0]) ? "then_branch" : "else_branch";
      return GraphLowerer(state_, this).Lower(node.graphs.at(branch));
    }
    const Lowering& lowering = Table().at(node.op);
    const Graph& graph = state_.builder.graph();
    const size_t first_new = graph.tensors.size();
    Values results = Apply(lowering, node, std::move(inputs));
    for (size_t t = first_new; t < graph.tensors.size(); ++t) {
      RequireSaneShape(graph.tensors[t].shape);
      CountConstant(graph.tensors[t]);
    }
    if (graph.tensors.size() > kMaxTensors) {
      throw InputError("the model needs more than the limit of {} tensors", kMaxTensors);
    }
    for (Value& result : results) result = state_.rewriter.Settled(result);
    if (lowering.makes_sequence) return {{results, true}};
    std::vector<OnnxValue> outputs;
    for (const Value& result : results) outputs.push_back({{result}});
    return outputs;
  }

  void CountConstant(const Tensor& tensor) {
    state_.constant_bytes += tensor.value.bytes();
    if (state_.constant_bytes > kMaxConstantBytes) {
      throw InputError("the model computes more than the limit of 4 GiB of constants");
    }
  }

  void CountStep() {
    if (++state_.steps > kMaxOnnxNodes) {
      throw InputError("unrolled, the model passes the limit of {} nodes", kMaxOnnxNodes);
    }
  }

  bool IsTrue(const OnnxValue& condition) const {
    const std::optional<Array> known =
        condition.tensors.size() == 1 ? EvaluateConstant(condition.tensors[0], kMaxFoldedElements)
                                      : std::nullopt;
    if (!known || known->size() != 1) {
      throw InputError("its condition must be known before the model runs");
    }
    return known->ToInts()[0] != 0;
  }

  // The body maps (iteration, condition, carried...) to (condition, carried..., collected...).
  std::vector<OnnxValue> Unroll(const OnnxNode& node, const std::vector<OnnxValue>& inputs) {
    const NodeContext context(state_, node, inputs);
    const OnnxGraph& body = node.graphs.at("body");
    if (inputs.size() < 2 || body.inputs.size() != inputs.size() ||
        body.outputs.size() + 1 < inputs.size()) {
      throw InputError("its body does not fit its {} inputs", inputs.size());
    }
    const int64_t trips = context.Has(0) ? context.KnownInt(0) : kMaxIterations + 1;
    std::vector<OnnxValue> carried(inputs.begin() + 1, inputs.end());
    if (!context.Has(1)) carried[0] = {{state_.builder.Scalar(1, DType::kBool)}};
    std::vector<Values> collected(body.outputs.size() - carried.size());
    for (int64_t i = 0; i < trips && (!context.Has(1) || IsTrue(carried[0])); ++i) {
      if (i == kMaxIterations) throw InputError("it passes the limit of {} iterations", i);
      CountStep();
      GraphLowerer inner(state_, this);
      inner.Define(body.inputs[0], {{context.IntConstant({}, {i})}});
      for (size_t c = 0; c < carried.size(); ++c) inner.Define(body.inputs[c + 1], carried[c]);
      const std::vector<OnnxValue> results = inner.Lower(body);
      std::copy_n(results.begin(), carried.size(), carried.begin());
      for (size_t c = 0; c < collected.size(); ++c) {
        const Values& tensors = results[carried.size() + c].tensors;
        if (tensors.size() != 1) throw InputError("it can collect only tensors");
        collected[c].push_back(Reshape(tensors[0], Joined({1}, tensors[0].shape())));
      }
    }
    carried.erase(carried.begin());
    for (const Values& parts : collected) {
      if (parts.empty()) throw InputError("it collects the results of no iteration");
      carried.push_back({{context.Settled(Join(context, parts, 0))}});
    }
    return carried;
  }

  // No primitive takes an operand without elements. Such a node is lowered with a stand-in extent
  // for each 0, only to see where in its outputs that extent ends up.
  Values Apply(const Lowering& lowering, const OnnxNode& node, std::vector<OnnxValue> inputs) {
    std::set<int64_t> extents;
    for (const OnnxValue& input : inputs) {
      for (const Value& tensor : input.tensors) {
        for (const int64_t extent : tensor.shape()) extents.insert(extent);
      }
    }
    const bool stands_in = !lowering.takes_empty && extents.contains(0);
    int64_t stand_in = 1009;
    while (extents.contains(stand_in)) ++stand_in;
    for (OnnxValue& input : inputs) {
      for (Value& tensor : input.tensors) {
        if (!stands_in || SizeOf(tensor) > 0) continue;
        Shape shape = tensor.shape();
        std::ranges::replace(shape, 0, stand_in);
        RequireSaneShape(shape);
        tensor = Full(state_.builder, shape, 0, tensor.dtype());
      }
    }
    NodeContext context(state_, node, std::move(inputs));
    Values results = lowering.lower(context);
    for (Value& result : results) {
      if (!stands_in) continue;
      Shape shape = result.shape();
      std::ranges::replace(shape, stand_in, 0);
      if (NumElements(shape) > 0) throw InputError("an input has no elements");
      result = context.Empty(result.dtype(), shape);
    }
    return results;
  }

  LoweringState& state_;
  GraphLowerer* outer_;
  std::unordered_map<std::string, OnnxValue> values_;
  std::unordered_map<std::string, const OnnxTensor*> initializers_;  // Read when first used.
};

}  // namespace

std::vector<std::string> SupportedOnnxOps() {
  std::vector<std::string> ops;
  for (const auto& [op, lowering] : Table()) ops.push_back(op);
  return ops;
}

void RequireSupportedOps(const OnnxModel& model) {
  Unsupported found;
  FindUnsupported(model.graph, found);
  std::vector<std::string> complaints;
  if (!found.unknown.empty()) {
    complaints.push_back(
        fmt::format("unsupported operators: {}; write those layers with the operators that "
                    "docs/onnx.md lists",
                    fmt::join(found.unknown, ", ")));
  }
  if (!found.misdated.empty()) {
    complaints.push_back(fmt::format("not supported in opset {}: {}; export with a newer opset",
                                     model.opset, fmt::join(found.misdated, ", ")));
  }
  if (!complaints.empty()) throw InputError("{}: {}", model.path, fmt::join(complaints, "; also "));
}

Values LowerGraph(const OnnxGraph& graph, const std::map<std::string, Value>& leaves,
                  LoweringState& state) {
  GraphLowerer lowerer(state, nullptr);
  for (const auto& [name, value] : leaves) lowerer.Define(name, {{value}});
  Values outputs;
  for (const OnnxValue& output : lowerer.Lower(graph)) {
    if (output.is_sequence || output.tensors.empty()) {
      throw InputError("output '{}' is not a tensor", graph.outputs[outputs.size()]);
    }
    outputs.push_back(output.tensors[0]);
  }
  return outputs;
}

}  // namespace partita::frontend
