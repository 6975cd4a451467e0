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

// An epsilon keeps a root, a logarithm or a divisor from 0.
bool NeedsEpsilon(const OnnxNode& node, size_t input) {
  return node.op == "Div" ? input == 1 : IsOneOf(node, {"Log", "Pow", "Reciprocal", "Sqrt"});
}

class SingleNumbers {
 public:
  explicit SingleNumbers(const OnnxGraph& graph) : graph_(graph) {
    for (const OnnxTensor& tensor : graph.initializers)
      shapes_[tensor.stored.name] = tensor.stored.shape;
    for (const OnnxNode& node : graph.nodes) {
      if (OnlyMoves(node)) {
        sources_[node.outputs[0]] = SourceOf(node.inputs[0]);
        continue;
      }
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const std::string source = SourceOf(node.inputs[i]);
        if (NeedsEpsilon(node, i)) guarded_.insert(source);
        if (IsProduct(node) && i < 2 && shapes_.contains(source)) layers_.insert(node.outputs[0]);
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
  std::set<std::string> layers_;                // Products with a stored tensor.
  std::set<std::string> guarded_;
};

}  // namespace

std::map<std::string, std::string> FindSingleParameters(const OnnxGraph& graph) {
  return SingleNumbers(graph).Find();
}

}  // namespace partita::frontend
