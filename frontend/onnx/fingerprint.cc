#include "frontend/onnx/fingerprint.h"

#include <fmt/ranges.h>

#include <boost/hash2/sha2.hpp>

namespace partita::frontend {
namespace {

void Describe(const OnnxGraph& graph, std::string& text) {
  for (const OnnxTensor& tensor : graph.initializers) {
    text += fmt::format("{}{}\n", tensor.stored.name, ToString(tensor.stored.shape));
  }
  for (const OnnxNode& node : graph.nodes) {
    text += fmt::format("{}={}({}){}\n", fmt::join(node.outputs, ","), node.op,
                        fmt::join(node.inputs, ","), node.attributes.ToString());
    for (const auto& [name, inner] : node.graphs) Describe(inner, text);
  }
  text += fmt::format("{}\n", fmt::join(graph.outputs, ","));
}

}  // namespace

std::string FingerprintOf(const OnnxModel& model) {
  std::string text;
  for (const DeclaredInput& input : model.inputs) {
    text += input.name;
    for (size_t d = 1; d < input.dims.size(); ++d) {
      text += fmt::format(",{}", input.dims[d].extent.value_or(-1));
    }
  }
  Describe(model.graph, text);
  boost::hash2::sha2_256 hash;
  hash.update(text.data(), text.size());
  return to_string(hash.result()).substr(0, 16);
}

}  // namespace partita::frontend
