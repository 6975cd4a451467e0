#include "frontend/hf/save.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "graph/error.h"
#include "io/file.h"
#include "io/glob.h"
#include "io/json.h"
#include "io/rename.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostSettingsBytes = 1 << 30;

bool GoesWithTheModel(const std::string& name) {
  return MatchesAnyGlob({"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                         "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt",
                         "added_tokens.json", "special_tokens_map.json", "chat_template.*"},
                        name);
}

// A link is replaced, and not followed: in transformers' cache, other models share its target.
void Replace(const fs::path& path, const std::function<void(const std::string&)>& write) {
  if (!fs::is_symlink(path)) return write(path);
  const fs::path fresh = path.string() + ".new";
  write(fresh);
  RenameDurably(fresh, path);
}

void ReplaceText(const fs::path& path, const std::string& text) {
  Replace(path, [&](const std::string& target) { WriteFileAtomically(target, text); });
}

}  // namespace

void PrepareHuggingFaceFolder(const std::string& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw InputError("{}: the folder cannot be made ({}); name one that you can write to", folder,
                     error.message());
  }
  for (const char* name : {"model.safetensors", "config.json"}) {
    const fs::path path = fs::path(folder) / name;
    RequireWritable(path.string() + (fs::is_symlink(path) ? ".new" : ""));
  }
}

void SaveHuggingFaceFolder(const std::string& model, const std::string& folder, DType dtype,
                           const std::function<void(const std::string&)>& write_weights) {
  const fs::path target = folder;
  Replace(target / "model.safetensors", write_weights);
  for (const fs::directory_entry& file : fs::directory_iterator(target)) {
    if (MatchesAnyGlob({"model.safetensors.index.json", "model-*-of-*.safetensors"},
                       file.path().filename()))
      fs::remove(file);
  }

  // Written anew, as Python's parser takes no comments, and transformers loads in the stated type.
  const fs::path config =
      fs::is_directory(model) ? fs::path(model) / "config.json" : fs::path(model);
  nlohmann::json settings = ParseJsonObject(ReadTextFile(config, kMostSettingsBytes), config);
  settings["dtype"] = settings["torch_dtype"] = NameOf(dtype);
  ReplaceText(target / "config.json", settings.dump(2) + "\n");

  const fs::path source = fs::absolute(config).parent_path();
  if (fs::equivalent(source, target)) return;
  for (const fs::directory_entry& file : fs::directory_iterator(source)) {
    if (GoesWithTheModel(file.path().filename()))
      ReplaceText(target / file.path().filename(), ReadTextFile(file.path(), kMostSettingsBytes));
  }
}

}  // namespace partita
