#include "frontend/onnx/single_numbers.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <string_view>

namespace partita::frontend {
namespace {

bool IsOneOf(const OnnxNode& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::count(ops, node.op) > 0;
}

bool OnlyMoves(const OnnxNode& node) {
  return IsOneOf(node,
                 {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"});
}

bool IsProduct(const OnnxNode& node) {
  return IsOneOf(node, {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"});
}

bool IsSum(const OnnxNode& node) { return IsOneOf(node, {"Add", "ReduceSum", "Sum"}); }

class SingleNumbers {
 public:
  explicit SingleNumbers(const OnnxGraph& graph) : graph_(graph) {
    for (const OnnxTensor& tensor : graph.initializers) {
      shapes_[tensor.stored.name] = tensor.stored.shape;
      if (tensor.values && tensor.values->size() == 1 && tensor.values->ToDoubles()[0] >= 1)
        safe_exponents_.insert(tensor.stored.name);
    }
    for (const OnnxNode& node : graph.nodes) {
      if (OnlyMoves(node)) {
        sources_[node.outputs[0]] = SourceOf(node.inputs[0]);
        continue;
      }
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const std::string source = SourceOf(node.inputs[i]);
        if (NeedsEpsilon(node, i)) guarded_.insert(source);
        if ((i < 2 && IsWeight(node, source)) || (IsSum(node) && layers_.contains(source)))
          layers_.insert(node.outputs[0]);
      }
    }
  }

  std::map<std::string, std::string> Find() const {
    std::map<std::string, std::string> found;
    // Exporters share a constant among all its uses, so every use must be a parameter's.
    std::set<std::string> constants;
    for (const OnnxNode& node : graph_.nodes) {
      for (size_t i = 0; i < node.inputs.size() && !OnlyMoves(node); ++i) {
        const auto stored = shapes_.find(SourceOf(node.inputs[i]));
        if (stored == shapes_.end() || NumElements(stored->second) != 1) continue;
        const std::string_view use = stored->second.empty() ? "" : UseOf(node, i);
        if (use.empty()) constants.insert(stored->first);
        found[stored->first] = use;
      }
    }
    for (const std::string& name : constants) found.erase(name);
    return found;
  }

 private:
  std::string SourceOf(const std::string& name) const {
    const auto found = sources_.find(name);
    return found == sources_.end() ? name : found->second;
  }

  // An epsilon keeps a root, a logarithm or a divisor from 0.
  bool NeedsEpsilon(const OnnxNode& node, size_t input) const {
    if (node.op == "Pow") return !safe_exponents_.contains(SourceOf(node.inputs.back()));
    return node.op == "Div" ? input == 1 : IsOneOf(node, {"Log", "Reciprocal", "Sqrt"});
  }

  // A single factor is a scale, and a vector's product with the input is a layer by hand.
  bool IsWeight(const OnnxNode& node, const std::string& name) const {
    const auto stored = shapes_.find(name);
    return stored != shapes_.end() &&
           (IsProduct(node) || (node.op == "Mul" && NumElements(stored->second) > 1));
  }

  std::string_view UseOf(const OnnxNode& node, size_t input) const {
    if (IsProduct(node) && input < 2) return "the weight of a product";
    if (input == 1 && IsOneOf(node, {"BatchNormalization", "GroupNormalization",
                                     "InstanceNormalization", "PRelu"})) {
      return "the scale of a layer";
    }
    const bool is_offset = IsOneOf(node, {"Add", "Sum"}) && node.inputs.size() == 2 &&
                           layers_.contains(SourceOf(node.inputs[1 - input])) &&
                           !guarded_.contains(node.outputs[0]);
    return is_offset ? "the offset of a product" : "";
  }

  const OnnxGraph& graph_;
  std::map<std::string, Shape> shapes_;         // Of the initializers.
  std::map<std::string, std::string> sources_;  // What each value is a rearrangement of.
  std::set<std::string> layers_;                // Products with a stored tensor, and their sums.
  std::set<std::string> guarded_;
  std::set<std::string> safe_exponents_;
};

}  // namespace

std::map<std::string, std::string> FindSingleParameters(const OnnxGraph& graph) {
  return SingleNumbers(graph).Find();
}

}  // namespace partita::frontend
