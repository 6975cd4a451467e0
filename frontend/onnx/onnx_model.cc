#include "frontend/onnx/onnx_model.h"

#include <onnx/defs/schema.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_map>

#include "frontend/onnx/inline_functions.h"
#include "frontend/onnx/proto_file.h"

namespace partita::frontend {
namespace {

constexpr int kBaseOpset = 13;

using Names = std::set<std::string>;

bool IsDefaultDomain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

template <typename Proto>
std::optional<std::string_view> Metadata(const Proto& proto, std::string_view key) {
  for (const onnx::StringStringEntryProto& entry : proto.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return std::nullopt;
}

// Each text that stands between `opening` and the next single quote, as Python prints strings.
std::vector<std::string> Quoted(std::string_view text, std::string_view opening = "'") {
  std::vector<std::string> found;
  for (size_t at = text.find(opening); at != text.npos; at = text.find(opening, at + 1)) {
    const size_t begin = at + opening.size();
    at = text.find('\'', begin);
    if (at == text.npos) break;
    found.emplace_back(text.substr(begin, at - begin));
  }
  return found;
}

int OpsetOf(const onnx::ModelProto& model) {
  const int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  for (const onnx::OperatorSetIdProto& entry : model.opset_import()) {
    if (!IsDefaultDomain(entry.domain())) continue;
    if (entry.version() < 1 || entry.version() > newest) {
      throw InputError("opset {} is unknown; export with one from {} to {}", entry.version(),
                       kBaseOpset, newest);
    }
    return entry.version();
  }
  throw InputError("it names no opset for ONNX's own operators");
}

class GraphReader {
 public:
  GraphReader(const ProtoFile& file, int opset) : file_(file), opset_(opset) {}

  // Adds to `needed` every name that the graph reads, which may be of an outer graph.
  OnnxGraph Read(const onnx::GraphProto& proto, Names& needed) const {
    if (!proto.sparse_initializer().empty()) throw InputError("sparse tensors are not supported");
    OnnxGraph graph;
    for (const onnx::ValueInfoProto& input : proto.input()) graph.inputs.push_back(input.name());
    for (const onnx::ValueInfoProto& output : proto.output()) {
      graph.outputs.push_back(output.name());
      needed.insert(output.name());
    }
    const bool is_main = &proto == &file_.model.graph();
    for (int i = 0; i < proto.initializer_size(); ++i) {
      const bool was_scanned = is_main && i < std::ssize(file_.skipped);
      graph.initializers.push_back(TensorFromProto(proto.initializer(i), file_.path,
                                                   was_scanned ? file_.skipped[i] : std::nullopt));
    }
    for (int n = proto.node_size() - 1; n >= 0; --n) {
      const onnx::NodeProto& node = proto.node(n);
      const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
      if (std::ranges::none_of(node.output(), is_needed)) continue;
      const std::string name =
          node.name().empty() ? fmt::format("{}_{}", node.op_type(), n) : node.name();
      try {
        graph.nodes.push_back(ReadNode(node, name, needed));
      } catch (const InputError& error) {
        throw InputError("node '{}' ({}): {}", name, node.op_type(), error.what());
      }
    }
    std::ranges::reverse(graph.nodes);
    return graph;
  }

 private:
  OnnxNode ReadNode(const onnx::NodeProto& proto, const std::string& name, Names& needed) const {
    OnnxNode node{.name = name, .op = proto.op_type()};
    // The scopes end with the traced operation, after its module.
    const std::vector<std::string> scopes =
        Quoted(Metadata(proto, "pkg.torch.onnx.name_scopes").value_or(""));
    if (!scopes.empty()) node.module = scopes.size() > 1 ? scopes.end()[-2] : "";
    node.holds_batch_norm =
        Metadata(proto, "pkg.onnxscript.rewriter.rule_name").value_or("").find("FuseBatchNorm") !=
        std::string_view::npos;
    for (const std::string& output : proto.output()) {
      node.outputs.push_back(needed.contains(output) ? output : "");
    }
    for (const std::string& input : proto.input()) {
      node.inputs.push_back(input);
      if (!input.empty()) needed.insert(input);
    }
    if (IsDefaultDomain(proto.domain())) {
      CheckAgainstSchema(proto, node);
    } else {
      node.op = proto.domain() + "." + node.op;
      if (proto.domain() == kOwnDomain) node.definition = 1;
    }
    if (node.definition == 0) return node;
    if (Metadata(proto, kStopsGradient)) node.attributes.Set(kStopsGradient, 1);
    for (const onnx::AttributeProto& attribute : proto.attribute()) {
      ReadAttribute(attribute, node, needed);
    }
    return node;
  }

  void CheckAgainstSchema(const onnx::NodeProto& proto, OnnxNode& node) const {
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op, opset_);
    if (schema == nullptr || schema->Deprecated()) return;
    node.definition = schema->SinceVersion();
    node.outdated =
        opset_ < kBaseOpset && schema != onnx::OpSchemaRegistry::Schema(node.op, kBaseOpset);
    try {
      schema->Verify(proto);
    } catch (const std::exception& error) {
      throw InputError("it does not fit opset {}: {}", opset_, error.what());
    }
  }

  void ReadAttribute(const onnx::AttributeProto& proto, OnnxNode& node, Names& needed) const {
    const std::string& name = proto.name();
    switch (proto.type()) {
      case onnx::AttributeProto::INT: return node.attributes.Set(name, proto.i());
      case onnx::AttributeProto::FLOAT: return node.attributes.Set(name, double{proto.f()});
      case onnx::AttributeProto::STRING: return node.attributes.Set(name, proto.s());
      case onnx::AttributeProto::INTS:
        return node.attributes.Set(name, Shape(proto.ints().begin(), proto.ints().end()));
      case onnx::AttributeProto::FLOATS:
        node.tensors[name].values = Array::FromDoubles(
            {proto.floats_size()}, {proto.floats().begin(), proto.floats().end()});
        return;
      case onnx::AttributeProto::TENSOR:
        node.tensors[name] = TensorFromProto(proto.t(), file_.path);
        return;
      case onnx::AttributeProto::GRAPH: node.graphs[name] = Read(proto.g(), needed); return;
      default: return;  // No operator that partita knows reads the other kinds.
    }
  }

  const ProtoFile& file_;
  int opset_;
};

void ReadInputs(const onnx::GraphProto& proto, OnnxModel& model) {
  Names stored;
  for (const onnx::TensorProto& tensor : proto.initializer()) {
    if (!stored.insert(tensor.name()).second) {
      throw InputError("two initializers are named '{}'", tensor.name());
    }
  }
  for (const onnx::ValueInfoProto& input : proto.input()) {
    if (stored.contains(input.name())) continue;
    const onnx::TypeProto::Tensor& type = input.type().tensor_type();
    if (!type.has_shape()) throw InputError("input '{}' is not a tensor with a rank", input.name());
    DeclaredInput& declared = model.inputs.emplace_back(DeclaredInput{input.name()});
    for (const onnx::TensorShapeProto::Dimension& dim : type.shape().dim()) {
      // Some converters write -1 for an open dimension.
      const bool is_fixed = dim.has_dim_value() && dim.dim_value() >= 0;
      declared.dims.push_back(
          {is_fixed ? std::optional(dim.dim_value()) : std::nullopt, dim.dim_param()});
    }
    try {
      model.input_types.push_back(GraphTypeOf(DTypeFromOnnx(type.elem_type())));
    } catch (const InputError& error) {
      throw InputError("input '{}': {}", input.name(), error.what());
    }
  }
}

// Nodes that the exporter's optimiser made have no module, and take that of their first input.
void InheritModules(OnnxGraph& graph) {
  std::unordered_map<std::string, std::optional<std::string>> modules;
  for (OnnxNode& node : graph.nodes) {
    if (!node.module && !node.inputs.empty()) node.module = modules[node.inputs[0]];
    for (const std::string& output : node.outputs) {
      if (!output.empty()) modules[output] = node.module;
    }
  }
}

void ReadExporterNotes(const onnx::GraphProto& proto, OnnxModel& model) {
  InheritModules(model.graph);
  if (const auto signature = Metadata(proto, "pkg.torch.export.ExportedProgram.graph_signature")) {
    model.listed_parameters = Quoted(*signature, "PARAMETER target='");
    model.listed_buffers = Quoted(*signature, "BUFFER target='");
  }
  model.listed_frozen = Quoted(Metadata(proto, "partita.frozen").value_or(""));
  std::unordered_map<std::string, std::string_view> origins;
  for (const onnx::ValueInfoProto& info : proto.value_info()) {
    if (const auto names = Metadata(info, "pkg.onnxscript.optimizer.folded_from")) {
      origins[info.name()] = *names;
    }
  }
  for (OnnxTensor& tensor : model.graph.initializers) {
    tensor.folded_from = Quoted(origins[tensor.stored.name]);
  }
}

}  // namespace

OnnxModel ReadOnnxModel(const std::string& path) {
  ProtoFile file = ReadProtoFile(path);
  try {
    OnnxModel model{.path = path, .opset = OpsetOf(file.model)};
    InlineFunctions(file.model);
    Names needed;
    model.graph = GraphReader(file, model.opset).Read(file.model.graph(), needed);
    ReadInputs(file.model.graph(), model);
    ReadExporterNotes(file.model.graph(), model);
    for (const onnx::StringStringEntryProto& entry : file.model.metadata_props())
      model.metadata[entry.key()] = entry.value();
    return model;
  } catch (const InputError& error) {
    throw InputError("{}: {}", path, error.what());
  }
}

}  // namespace partita::frontend
