#include "frontend/hf/weight_packer.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/hf/families.h"
#include "frontend/hf/folder_weights.h"
#include "frontend/hf/import.h"
#include "frontend/stored_forms.h"
#include "io/array_reader.h"
#include "io/file_identity.h"
#include "io/glob.h"

namespace partita::hf {
namespace {

namespace fs = std::filesystem;

using ShardContents = std::vector<SavedTensor>;

// In order. A tensor that is too large has a shard to itself.
std::vector<ShardContents> CutIntoShards(const std::vector<SavedTensor>& tensors,
                                         int64_t most_bytes) {
  std::vector<ShardContents> shards;
  int64_t bytes = 0;
  for (const SavedTensor& tensor : tensors) {
    if (shards.empty() || bytes + tensor.bytes() > most_bytes) {
      shards.emplace_back();
      bytes = 0;
    }
    shards.back().push_back(tensor);
    bytes += tensor.bytes();
  }
  return shards;
}

void WriteIndex(const std::string& path, const std::vector<ShardContents>& shards,
                const std::vector<std::string>& files) {
  nlohmann::json index;
  int64_t bytes = 0;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    for (const SavedTensor& tensor : shards[shard]) {
      index["weight_map"][tensor.name] = files[shard];
      bytes += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = bytes;
  WriteFileAtomically(path, index.dump(2) + "\n");
}

// They follow the model's layers, and are neither trained nor saved.
void RequireNoFurtherLayerIn(const std::string& file, const std::string& config_path) {
  const Config config(config_path);
  if (!(config.Has("num_nextn_predict_layers") || config.Has("num_mtp_layers")) ||
      FileIdentity(fs::path(file).replace_filename(fs::path(config_path).filename())) !=
          FileIdentity(config_path)) {
    return;
  }
  for (const auto& [name, stored] : ReadWeightsFile(file)) {
    if (!PredictsFurtherTokens(config, name)) continue;
    throw InputError(
        "`save` {}: it holds '{}', of a layer that predicts further tokens, which this save would "
        "lose. Save under another name",
        file, name);
  }
}

}  // namespace

WeightPacker::WeightPacker(const Model& model)
    : config_path_(HuggingFaceConfigOf(model.path).value()) {
  if (!model.converted_graph.empty()) {
    Carry(model.stored_forms->carried);
    return;
  }
  const Family* family = FindFamily(Config(config_path_).Text("model_type", ""));
  if (family == nullptr || family->names.vision.empty()) return;
  const TensorNames& names = family->names;
  tower_globs_ = names.vision;
  const std::optional<std::string> file = FindWeightsFile(FolderOf(config_path_));
  if (!file) return;
  StoredArrays tower;
  for (const auto& [name, stored] : ReadWeightsFile(*file)) {
    if (MatchesAnyGlob(tower_globs_, name)) {
      tower[name] = stored;
    } else if (name == names.other_head) {
      source_names_[kHeadWeight] = name;
    } else if (name.starts_with(names.other_prefix)) {
      source_names_[names.prefix + name.substr(names.other_prefix.size())] = name;
    }
  }
  Carry(tower);
}

void WeightPacker::Carry(const StoredArrays& arrays) {
  const auto reader = std::make_shared<ArrayReader>();
  for (const auto& entry : arrays) {
    const auto& [name, stored] = entry;
    if (stored.byte_float != ByteFloat::kNo) {
      throw InputError(
          "{}: '{}' is quantized, and partita widens only the text model; save from the "
          "unquantized model",
          stored.path, name);
    }
    reader->Read(stored, {{{Span{NumElements(stored.shape), 0, 0}}}});  // It opens the file.
    const auto read = [reader, stored = entry.second](const Shard& slab) {
      return reader->Read(stored, slab);
    };
    tower_.push_back({name, stored.dtype, {stored.shape, read}});
  }
}

void WeightPacker::RequireReplaceable(const std::string& file) const {
  const fs::path beside = fs::path(file).replace_filename(kConfigFile);
  if (fs::path(file).filename() == kWeightsFile && fs::is_regular_file(beside) &&
      Config(beside).Has("quantization_config")) {
    throw InputError(
        "`save` {}: the config beside it would still call the weights quantized; name the folder",
        file);
  }
  RequireNothingLost(file);
}

void WeightPacker::RequireNothingLost(const std::string& file) const {
  if (!fs::is_regular_file(file)) return;
  RequireNoFurtherLayerIn(file, config_path_);
  if (tower_globs_.empty() || !tower_.empty()) return;
  for (const auto& [name, stored] : ReadWeightsFile(file)) {
    if (!MatchesAnyGlob(tower_globs_, name)) continue;
    throw InputError(
        "`save` {}: it holds a vision tower, which this save would lose. Save under another name, "
        "or train the folder that has the tower",
        file);
  }
}

std::vector<SavedTensor> WeightPacker::WithTower(std::vector<SavedTensor> parameters) const {
  for (SavedTensor& parameter : parameters) {
    const auto other = source_names_.find(parameter.name);
    if (other != source_names_.end()) parameter.name = other->second;
  }
  parameters.insert(parameters.end(), tower_.begin(), tower_.end());
  return parameters;
}

void WeightPacker::WriteFile(const std::string& path, std::vector<SavedTensor> parameters) const {
  WriteTensors(path, WithTower(std::move(parameters)));
}

std::vector<std::string> WeightPacker::WriteFolder(const std::string& folder,
                                                   std::vector<SavedTensor> parameters,
                                                   int64_t most_shard_bytes) const {
  const std::vector<ShardContents> shards =
      CutIntoShards(WithTower(std::move(parameters)), most_shard_bytes);
  std::vector<std::string> files;
  for (const ShardContents& shard : shards) {
    files.push_back(shards.size() == 1 ? kWeightsFile
                                       : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                     files.size() + 1, shards.size()));
    WriteTensors(fs::path(folder) / files.back(), shard);
  }
  if (shards.size() == 1) return files;
  WriteIndex(fs::path(folder) / kIndexFile, shards, files);
  files.emplace_back(kIndexFile);
  return files;
}

}  // namespace partita::hf
