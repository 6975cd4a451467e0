#include "frontend/model_files.h"

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "frontend/hf/import.h"
#include "frontend/hf/save.h"
#include "frontend/onnx/proto_file.h"
#include "frontend/weight_files.h"
#include "io/file.h"
#include "io/json.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

void FindLocations(const onnx::TensorProto& tensor, Names& names) {
  for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() == "location") names.insert(entry.value());
  }
}

void FindLocations(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes, Names& names) {
  for (const onnx::NodeProto& node : nodes) {
    for (const onnx::AttributeProto& attribute : node.attribute()) {
      FindLocations(attribute.t(), names);
      for (const onnx::TensorProto& tensor : attribute.g().initializer())
        FindLocations(tensor, names);
      FindLocations(attribute.g().node(), names);
    }
  }
}

Names ExternalDataOf(const std::string& path) try {
  const onnx::ModelProto model = frontend::ReadProtoFile(path).model;
  Names names;
  for (const onnx::TensorProto& tensor : model.graph().initializer()) FindLocations(tensor, names);
  FindLocations(model.graph().node(), names);
  for (const onnx::FunctionProto& function : model.functions())
    FindLocations(function.node(), names);
  return names;
} catch (const InputError&) {
  return {};
}

Names ShardsOf(const std::string& index_path) try {
  constexpr int64_t kMostIndexBytes = 100'000'000;
  nlohmann::json index = ParseJsonObject(ReadTextFile(index_path, kMostIndexBytes), index_path);
  Names names;
  for (const nlohmann::json& name : index["weight_map"]) {
    if (name.is_string()) names.insert(name.get<std::string>());
  }
  return names;
} catch (const InputError&) {
  return {};
}

bool IsFolder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

}  // namespace

std::optional<std::string> ConfigPathOf(const Model& model) {
  return HuggingFaceConfigOf(model.path);
}

std::vector<ModelPartFile> FilesOfModel(const Model& model) {
  if (const std::optional<std::string> config = ConfigPathOf(model)) {
    std::vector<ModelPartFile> files = FilesOfWeights(FolderOf(*config));
    files.push_back({*config, ModelPart::kFolderFile});
    if (!model.converted_graph.empty())
      files.push_back({model.converted_graph, ModelPart::kFolderFile});
    return files;
  }
  // A model that is built in C++ has a name, but no file.
  std::error_code ignored;
  if (!fs::is_regular_file(model.path, ignored)) return {};
  std::vector<ModelPartFile> files = {{model.path, ModelPart::kOnnx}};
  for (const std::string& name : ExternalDataOf(model.path))
    files.push_back({fs::path(model.path).parent_path() / name, ModelPart::kOnnxData});
  return files;
}

std::vector<ModelPartFile> FilesOfWeights(const std::string& path) {
  if (IsFolder(path)) {
    std::vector<ModelPartFile> files = FilesOfWeights(fs::path(path) / kIndexFile);
    files.push_back({fs::path(path) / kWeightsFile, ModelPart::kWeights});
    files.push_back({fs::path(path) / kConfigFile, ModelPart::kFolderFile});
    for (const std::string& name : CompanionFiles(path))
      files.push_back({fs::path(path) / name, ModelPart::kFolderFile});
    return files;
  }
  if (!HasExtension(path, ".json")) return {{path, ModelPart::kWeights}};
  std::vector<ModelPartFile> files = {{path, ModelPart::kShard}};
  for (const std::string& name : ShardsOf(path))
    files.push_back({fs::path(path).parent_path() / name, ModelPart::kShard});
  return files;
}

}  // namespace partita
