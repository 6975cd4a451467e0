#include "frontend/onnx/inline_functions.h"

#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <string>

#include "frontend/onnx/size_limits.h"
#include "graph/error.h"

namespace partita::frontend {
namespace {

constexpr int kMaxDepth = 64;
constexpr int64_t kMaxBytes = int64_t{1} << 31;

template <typename Proto>
using Repeated = google::protobuf::RepeatedPtrField<Proto>;

// As ONNX's inliner tells functions apart.
std::string IdOf(const std::string& domain, const std::string& name, const std::string& overload) {
  return fmt::format("{}::{}{}{}", domain == "ai.onnx" ? "" : domain, name,
                     overload.empty() ? "" : "::", overload);
}

// The inliner copies these to wherever the body refers to them.
int64_t ArgumentBytes(const Repeated<onnx::AttributeProto>& arguments) {
  int64_t bytes = 0;
  for (const onnx::AttributeProto& argument : arguments) {
    if (argument.has_g() || !argument.graphs().empty()) {
      throw InputError("a function takes the graph '{}' as an attribute; inline it when exporting",
                       argument.name());
    }
    bytes += argument.ByteSizeLong();
  }
  return bytes;
}

// Measures what inlining would give, since a few small functions can make billions of nodes.
class InlinedSize {
 public:
  struct Size {
    int64_t nodes = 0;
    int64_t copied_bytes = 0;  // At most.
    int depth = 0;

    void Add(const Size& inner) {
      nodes += inner.nodes;
      copied_bytes += inner.copied_bytes;
      depth = std::max(depth, inner.depth + 1);
    }
  };

  explicit InlinedSize(const onnx::ModelProto& model) {
    for (const onnx::FunctionProto& function : model.functions()) {
      const std::string id = IdOf(function.domain(), function.name(), function.overload());
      if (!functions_.emplace(id, &function).second)
        throw InputError("two functions are named '{}'", id);
    }
  }

  Size Of(const Repeated<onnx::NodeProto>& nodes, int depth) {
    Size size;
    for (const onnx::NodeProto& node : nodes) {
      RequireShallow(depth);
      ++size.nodes;
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (attribute.has_g()) size.Add(Of(attribute.g().node(), depth + 1));
        for (const onnx::GraphProto& graph : attribute.graphs())
          size.Add(Of(graph.node(), depth + 1));
      }
      const auto called = functions_.find(IdOf(node.domain(), node.op_type(), node.overload()));
      if (called != functions_.end()) size.Add(OfCall(node, *called->second, depth + 1));
      RequireShallow(depth + size.depth);
      if (size.nodes > kMaxOnnxNodes) {
        throw InputError("it has more than the limit of {} nodes", kMaxOnnxNodes);
      }
      if (size.copied_bytes > kMaxBytes) {
        throw InputError(
            "its functions take over the limit of 2 GiB when inlined; pass their tensors as "
            "inputs");
      }
    }
    return size;
  }

 private:
  static void RequireShallow(int depth) {
    if (depth > kMaxDepth) {
      throw InputError("its functions are recursive, or nested more than {} deep", kMaxDepth);
    }
  }

  Size OfCall(const onnx::NodeProto& call, const onnx::FunctionProto& function, int depth) {
    if (!bodies_.contains(&function)) {
      Size body = Of(function.node(), depth);
      body.copied_bytes +=
          function.ByteSizeLong() + body.nodes * ArgumentBytes(function.attribute_proto());
      bodies_[&function] = body;
    }
    Size size = bodies_[&function];
    size.copied_bytes += size.nodes * ArgumentBytes(call.attribute());
    return size;
  }

  std::map<std::string, const onnx::FunctionProto*> functions_;
  std::map<const onnx::FunctionProto*, Size> bodies_;
};

}  // namespace

void InlineFunctions(onnx::ModelProto& model) {
  InlinedSize(model).Of(model.graph().node(), 0);
  if (model.functions().empty()) return;
  try {
    onnx::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    throw InputError("its functions cannot be inlined: {}", error.what());
  }
}

}  // namespace partita::frontend
