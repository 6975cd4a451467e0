#include "frontend/hf/save.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "graph/error.h"
#include "io/file.h"
#include "io/glob.h"
#include "io/json.h"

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

}  // namespace

std::string PrepareHuggingFaceFolder(const std::string& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw InputError("{}: the folder cannot be made ({}); name one that you can write to", folder,
                     error.message());
  }
  return fs::path(folder) / "model.safetensors";
}

void CopyHuggingFaceSettings(const std::string& model, const std::string& folder, DType dtype) {
  const fs::path config =
      fs::is_directory(model) ? fs::path(model) / "config.json" : fs::path(model);
  const fs::path source = fs::absolute(config).parent_path();
  if (!fs::equivalent(source, folder)) {
    for (const fs::directory_entry& file : fs::directory_iterator(source)) {
      if (!GoesWithTheModel(file.path().filename())) continue;
      WriteFileAtomically(fs::path(folder) / file.path().filename(),
                          ReadTextFile(file.path(), kMostSettingsBytes));
    }
  }
  // Written anew, as Python's parser takes no comments, and transformers loads in the stated type.
  nlohmann::json settings = ParseJsonObject(ReadTextFile(config, kMostSettingsBytes), config);
  settings["dtype"] = settings["torch_dtype"] = NameOf(dtype);
  WriteFileAtomically(fs::path(folder) / "config.json", settings.dump(2) + "\n");
}

}  // namespace partita
