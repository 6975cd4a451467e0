#include "frontend/onnx/save.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "frontend/onnx/proto_file.h"
#include "frontend/same_values.h"
#include "io/file.h"
#include "io/slabs.h"

namespace partita {
namespace {

using frontend::OnnxTensor;
using frontend::ProtoFile;
using frontend::ReadProtoFile;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr int64_t kMinExternalBytes = 1024;
constexpr int64_t kExternalAlignment = 4096;

// What comes before the `size` bytes of a length-delimited field.
std::string FieldHeader(int field, int64_t size) {
  using Output = google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end =
      Output::WriteTagToArray(Wire::MakeTag(field, Wire::WIRETYPE_LENGTH_DELIMITED), bytes.data());
  return {bytes.data(), Output::WriteVarint64ToArray(size, end)};
}

struct Entry {
  OnnxTensor source;
  onnx::TensorProto header;  // All of the tensor but its values.
  bool is_parameter = false;
  const TiedCopy* copy = nullptr;  // If it is a copy of a parameter.
  Shape original_shape;            // That parameter's.
  int64_t bytes = 0;
  std::optional<int64_t> external_offset;

  // The initializer's field in the graph, up to where inline values begin.
  std::string Prefix() const {
    std::string body = header.SerializeAsString();
    if (!external_offset) body += FieldHeader(onnx::TensorProto::kRawDataFieldNumber, bytes);
    return FieldHeader(onnx::GraphProto::kInitializerFieldNumber, body.size() + InlineBytes()) +
           body;
  }
  int64_t InlineBytes() const { return external_offset ? 0 : bytes; }
};

std::vector<Entry> TakeInitializers(ProtoFile& file, const Model& model) {
  std::map<std::string, Shape> shapes;
  std::set<std::string> parameters;
  for (const TensorId id : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model.graph.tensors[id];
    shapes[parameter.name] = parameter.shape;
    parameters.insert(parameter.name);
  }
  std::vector<Entry> entries;
  for (const onnx::TensorProto& proto : file.model.graph().initializer()) {
    Entry entry{frontend::TensorFromProto(proto, file.path, file.skipped[entries.size()])};
    entry.header.set_name(proto.name());
    entry.header.set_data_type(proto.data_type());
    *entry.header.mutable_dims() = proto.dims();
    *entry.header.mutable_metadata_props() = proto.metadata_props();
    entry.is_parameter = parameters.erase(proto.name()) > 0;
    const auto copy = model.copies.find(proto.name());
    if (copy != model.copies.end() && shapes.contains(copy->second.original)) {
      entry.copy = &copy->second;
      entry.original_shape = shapes[copy->second.original];
    }
    entry.bytes = NumElements(entry.source.stored.shape) * SizeOf(entry.source.stored.dtype);
    entries.push_back(std::move(entry));
  }
  if (!parameters.empty()) {
    throw InputError("{} has changed since it was read: it no longer holds '{}'", file.path,
                     *parameters.begin());
  }
  file.model.mutable_graph()->clear_initializer();
  return entries;
}

void Embed(onnx::TensorProto& tensor, const std::string& path) {
  if (tensor.data_location() != onnx::TensorProto::EXTERNAL) return;
  const Array values = ReadArray(frontend::TensorFromProto(tensor, path).stored);
  tensor.set_raw_data(values.data(), values.bytes());
  tensor.clear_external_data();
  tensor.clear_data_location();
}

// The files that nodes' own tensors lie in may not be beside the target.
void EmbedTensorsOf(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
                    const std::string& path) {
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) Embed(*attribute.mutable_t(), path);
      if (!attribute.has_g()) continue;
      onnx::GraphProto& inner = *attribute.mutable_g();
      for (onnx::TensorProto& tensor : *inner.mutable_initializer()) Embed(tensor, path);
      EmbedTensorsOf(*inner.mutable_node(), path);
    }
  }
}

// Weights come by rows, and a transposed copy's rows are columns, so this holds the whole tensor.
void WriteCopy(const Entry& entry, const WeightReader& weights, AtomicFile& file) {
  const Array whole(entry.source.stored.dtype, entry.original_shape);
  for (const Shard& slab : SlabsOf(whole.shape()))
    InsertShard(weights(entry.copy->original, slab).CastTo(whole.dtype()), slab, whole);
  if (!entry.copy->transposed) return file.Write(whole.data(), whole.bytes());
  for (Shard slab : SlabsOf({whole.shape()[1], whole.shape()[0]})) {
    std::swap(slab.dims[0], slab.dims[1]);
    const Array piece = Transposed(ExtractShard(whole, slab));
    file.Write(piece.data(), piece.bytes());
  }
}

void WriteValues(const Entry& entry, const WeightReader& weights, AtomicFile& file) {
  if (entry.copy != nullptr) return WriteCopy(entry, weights, file);
  const StoredArray& stored = entry.source.stored;
  for (const Shard& shard : SlabsOf(stored.shape)) {
    const Array piece = entry.is_parameter ? weights(stored.name, shard).CastTo(stored.dtype)
                                           : entry.source.Read(shard);
    PARTITA_CHECK(piece.size() == NumElements(shard.LocalShape()));
    file.Write(piece.data(), piece.bytes());
  }
}

int64_t InitializerBytes(const std::vector<Entry>& entries) {
  int64_t bytes = 0;
  for (const Entry& entry : entries) bytes += entry.Prefix().size() + entry.InlineBytes();
  return bytes;
}

// The external files that the model now at `target` reads, if there is such a model.
std::set<std::string> ExternalFilesOf(const std::string& target) {
  std::set<std::string> names;
  try {
    const ProtoFile file = ReadProtoFile(target);
    for (const onnx::TensorProto& tensor : file.model.graph().initializer()) {
      for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
        if (entry.key() == "location") names.insert(entry.value());
      }
    }
  } catch (const InputError&) {
    return {};
  }
  return names;
}

void WriteExternalData(const std::filesystem::path& path, const WeightReader& weights,
                       std::vector<Entry>& entries) {
  AtomicFile file(path);
  int64_t offset = 0;
  for (Entry& entry : entries) {
    if (entry.bytes < kMinExternalBytes) continue;
    const auto note = [&](const char* key, const std::string& value) {
      onnx::StringStringEntryProto& pair = *entry.header.add_external_data();
      pair.set_key(key);
      pair.set_value(value);
    };
    note("location", path.filename());
    note("offset", std::to_string(offset));
    note("length", std::to_string(entry.bytes));
    entry.header.set_data_location(onnx::TensorProto::EXTERNAL);
    entry.external_offset = offset;
    file.Seek(offset);
    WriteValues(entry, weights, file);
    offset += (entry.bytes + kExternalAlignment - 1) / kExternalAlignment * kExternalAlignment;
  }
  file.Commit();
}

}  // namespace

void SaveOnnx(const Model& model, const std::string& target, const WeightReader& weights,
              int64_t max_file_bytes) {
  ProtoFile source = ReadProtoFile(model.path);
  std::vector<Entry> entries = TakeInitializers(source, model);
  EmbedTensorsOf(*source.model.mutable_graph()->mutable_node(), source.path);
  for (onnx::FunctionProto& function : *source.model.mutable_functions()) {
    EmbedTensorsOf(*function.mutable_node(), source.path);
  }
  const std::string graph = source.model.graph().SerializeAsString();
  source.model.clear_graph();
  const std::string outer = source.model.SerializeAsString();
  const auto graph_header = [&] {
    return FieldHeader(onnx::ModelProto::kGraphFieldNumber,
                       graph.size() + InitializerBytes(entries));
  };

  // Two files cannot be replaced at once. So the data takes whichever of two names the old model
  // does not use, and the old data goes only once the model has been replaced.
  const std::array<std::filesystem::path, 2> data = {target + ".data", target + ".data2"};
  const std::set<std::string> in_use = ExternalFilesOf(target);
  const int fresh = in_use.contains(data[0].filename()) ? 1 : 0;
  AtomicFile file(target);
  const int64_t inline_size =
      outer.size() + graph_header().size() + graph.size() + InitializerBytes(entries);
  if (inline_size > max_file_bytes) WriteExternalData(data[fresh], weights, entries);

  file.Write(outer + graph_header() + graph);
  for (const Entry& entry : entries) {
    file.Write(entry.Prefix());
    if (!entry.external_offset) WriteValues(entry, weights, file);
  }
  file.Commit();
  if (inline_size > max_file_bytes && in_use.contains(data[1 - fresh].filename())) {
    std::filesystem::remove(data[1 - fresh]);
  }
}

}  // namespace partita
