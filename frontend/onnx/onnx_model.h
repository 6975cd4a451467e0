#pragma once

// What the importer needs of an ONNX file, as plain values, so that protobuf stays in few files.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/input_shapes.h"
#include "graph/attributes.h"
#include "io/stored_array.h"

namespace partita::frontend {

// The type in which the graph holds a file's `dtype`.
constexpr DType GraphTypeOf(DType dtype) {
  return IsFloat(dtype) ? DType::kFloat32 : dtype == DType::kBool ? dtype : DType::kInt64;
}

// The type with this number in TensorProto.DataType. Throws InputError if partita has none.
DType DTypeFromOnnx(int64_t data_type);

struct OnnxTensor {
  StoredArray stored;           // Without a path if the values are in `values`.
  std::optional<Array> values;  // Only of a small tensor, or one that is not stored as raw bytes.
  std::vector<std::string> folded_from;  // What the exporter computed it from.

  Array Read(const Shard& shard) const {
    return values ? ExtractShard(*values, shard) : ReadShard(stored, shard);
  }
  // All of it, in its graph type.
  Array ReadWhole() const {
    return (values ? *values : ReadArray(stored)).CastTo(GraphTypeOf(stored.dtype));
  }
};

// As metadata and then as an attribute, it makes an Identity stand for PyTorch's detach.
inline constexpr const char* kStopsGradient = "partita.stop_gradient";

// Of partita's own operators, such as "partita.Attention". All have the definition 1.
inline constexpr const char* kOwnDomain = "partita";

// The key of the metadata that marks a converted folder's graph.
inline constexpr const char* kConvertedVersion = "partita.version";

struct OnnxNode;

struct OnnxGraph {
  std::vector<std::string> inputs;
  std::vector<OnnxTensor> initializers;
  std::vector<OnnxNode> nodes;  // Only those that an output needs.
  std::vector<std::string> outputs;
};

struct OnnxNode {
  std::string name;                   // Never empty.
  std::optional<std::string> module;  // The path of the PyTorch module that it was traced in.
  std::string op;                     // With its domain, unless that is the default one.
  // An absent optional input is "", and so is an output that nothing reads.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes attributes;
  std::map<std::string, OnnxTensor> tensors;  // Attributes that are tensors or lists of floats.
  std::map<std::string, OnnxGraph> graphs;
  int definition = 0;     // The opset that last changed its operator; 0 if ONNX has none so named.
  bool outdated = false;  // That definition had been replaced by opset 13.
  bool holds_batch_norm = false;  // The exporter notes that it folded one into this layer.
};

// Of a BatchNormalization. Before opset 14, only its further outputs say so.
inline bool IsInTrainingMode(const OnnxNode& node) {
  return node.definition < 14 ? node.outputs.size() > 1 : node.attributes.Flag("training_mode");
}

struct OnnxModel {
  std::string path;
  int opset = 0;
  std::vector<DeclaredInput> inputs;
  std::vector<DType> input_types;
  OnnxGraph graph;
  // What PyTorch's default exporter lists as parameters, and as buffers.
  std::optional<std::vector<std::string>> listed_parameters;
  std::vector<std::string> listed_buffers;
  std::vector<std::string> listed_frozen;  // By partita's own export: they have no requires_grad.
  std::map<std::string, std::string> metadata;  // The model's own.
};

// Reads and checks the file, but none of its large tensors. Local functions are inlined.
OnnxModel ReadOnnxModel(const std::string& path);

}  // namespace partita::frontend
