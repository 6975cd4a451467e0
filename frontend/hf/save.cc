#include "frontend/hf/save.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "frontend/hf/config.h"
#include "frontend/hf/import.h"
#include "frontend/stored_forms.h"
#include "graph/error.h"
#include "io/draft_folder.h"
#include "io/file.h"
#include "io/glob.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplateFolder = "additional_chat_templates";

// The names under which transformers' tokenizers keep a vocabulary.
bool IsVocabulary(const std::string& name) {
  return MatchesAnyGlob(
      {"tokenizer.json", "tokenizer.*.json", "tokenizer.model*", "vocab.json", "vocab.txt",
       "merges.txt", "bpe.codes", "spiece.model", "spm*.model", "sentencepiece*.model", "*.spm",
       "tiktoken.model", "*.tiktoken", "tekken.json"},
      name);
}

// Of generation, of the tokenizer, and of a vision tower's image processor.
bool IsSettings(const std::string& name) {
  return MatchesAnyGlob({"generation_config.json", "tokenizer_config.json", "added_tokens.json",
                         "special_tokens_map.json", "chat_template.*", "preprocessor_config.json",
                         "processor_config.json"},
                        name);
}

// What "auto_map" may name, in the config or the tokenizer's.
bool IsCode(const std::string& name) {
  return MatchesAnyGlob({"tokenization_*.py", "configuration_*.py", "modeling_*.py"}, name);
}

// In order. A broken link counts, so that it is reported rather than passed over.
std::vector<std::string> FilesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.is_directory(ignored)) names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::string BytesOf(const std::string& path) {
  const InputFile file(path);
  std::string bytes(file.size(), '\0');
  file.ReadAt(0, bytes.data(), file.size());
  return bytes;
}

// Written anew, as Python's parser takes no comments, and transformers loads in the stated type.
std::string ConfigFor(DType dtype, nlohmann::json settings) {
  const auto state_type = [&](nlohmann::json& section) {
    if (!section.is_object()) return;
    section["dtype"] = section["torch_dtype"] = NameOf(dtype);
    section.erase("quantization_config");
  };
  state_type(settings);
  if (settings.contains("text_config")) state_type(settings["text_config"]);
  settings.erase("transformers_weights");  // It names a file in place of model.safetensors.
  // DeepSeek's layers that predict further tokens are never saved.
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"}) {
    if (settings.contains(key)) settings[key] = 0;
  }
  return settings.dump(2) + "\n";
}

}  // namespace

std::vector<std::string> CompanionFiles(const std::string& folder) {
  std::vector<std::string> names = FilesIn(folder);
  std::erase_if(names, [](const std::string& name) {
    return !IsVocabulary(name) && !IsSettings(name) && !IsCode(name);
  });
  for (const std::string& name : FilesIn(fs::path(folder) / kTemplateFolder))
    names.push_back(fs::path(kTemplateFolder) / name);
  return names;
}

FolderContents::FolderContents(const Model& model, DType dtype, int64_t most_shard_bytes)
    : packer_(model), most_shard_bytes_(most_shard_bytes) {
  const std::string config_path = HuggingFaceConfigOf(model.path).value();
  files_[kConfigFile] = ConfigFor(dtype, hf::ReadConfig(config_path));
  const fs::path source = fs::absolute(config_path).parent_path();
  for (const std::string& name : CompanionFiles(source)) {
    files_[name] = BytesOf(source / name);
    has_tokenizer_ |= IsVocabulary(name);
  }
  if (model.converted_graph.empty()) return;
  files_[kConvertedFile] = BytesOf(model.converted_graph);
  for (const std::string& name : model.stored_forms->code_files)
    files_[name] = BytesOf(source / name);
}

FolderContents::Changes FolderContents::ChangesTo(const std::string& folder) const {
  Changes changes;
  for (const auto& [name, bytes] : files_) changes.written.push_back(name);
  for (const std::string& name : FilesIn(folder)) {
    if (MatchesAnyGlob({kIndexFile, kShardFiles}, name)) changes.old_shards.push_back(name);
  }
  // Only an earlier model's tokenizer goes, and only for another.
  std::error_code ignored;
  if (!has_tokenizer_ || !fs::exists(fs::path(folder) / kConfigFile, ignored)) return changes;
  for (const std::string& name : CompanionFiles(folder)) {
    if (!files_.contains(name) && !IsCode(name)) changes.old_companions.push_back(name);
  }
  return changes;
}

void FolderContents::RequireWritableIn(const std::string& folder) const {
  std::vector<std::string> names = ChangesTo(folder).written;
  names.insert(names.end(), {kWeightsFile, kIndexFile});
  for (const std::string& name : names) RequirePublishable(fs::path(folder) / name);
  if (const std::optional<std::string> old = FindWeightsFile(folder))
    packer_.RequireNothingLost(*old);
}

void FolderContents::Save(const std::string& folder, std::vector<SavedTensor> parameters) const {
  const Changes changes = ChangesTo(folder);
  const DraftFolder draft(folder);
  for (const auto& [name, bytes] : files_) WriteFileAtomically(draft.PathOf(name), bytes);
  const std::vector<std::string> weights =
      packer_.WriteFolder(draft.path(), std::move(parameters), most_shard_bytes_);

  // Shards replace their namesakes one by one, and no index may pass a mixture off as a model.
  if (weights.size() > 1 && std::ranges::count(changes.old_shards, weights.front()) > 0) {
    fs::remove(fs::path(folder) / kIndexFile);
  }
  // The config comes last, so a new folder is no model until it is whole.
  for (const std::string& name : weights) draft.Publish(name);
  for (const std::string& name : changes.written) {
    if (name != kConfigFile) draft.Publish(name);
  }
  for (const std::string& name : changes.old_companions) fs::remove(fs::path(folder) / name);
  draft.Publish(kConfigFile);
  std::vector<std::string> old_weights = changes.old_shards;
  old_weights.insert(old_weights.begin(), kWeightsFile);
  for (const std::string& name : old_weights) {
    if (std::ranges::count(weights, name) == 0) fs::remove(fs::path(folder) / name);
  }
}

}  // namespace partita
