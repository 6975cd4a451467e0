#include "api/plan/model_places.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <regex>

#include "io/cache_folder.h"
#include "io/file.h"
#include "io/hub_cache.h"

namespace partita {

namespace fs = std::filesystem;

bool IsHubName(const std::string& model) {
  // The hub allows each part 96 characters.
  constexpr size_t kLongest = 2 * 96 + 1;
  constexpr std::array kOfFiles = {".onnx", ".onnxtxt",     ".gz",  ".json", ".pt",
                                   ".pth",  ".safetensors", ".bin", ".gguf"};
  if (model.size() > kLongest || !std::regex_match(model, std::regex(R"(\w[\w.-]*/\w[\w.-]*)")))
    return false;
  std::error_code ignored;
  return !fs::exists(fs::path(model).parent_path(), ignored) &&
         std::ranges::none_of(kOfFiles, [&](const char* end) { return HasExtension(model, end); });
}

std::string CachedGraphOf(const std::string& folder) {
  const fs::path path = fs::canonical(folder);
  if (!HubModelAt(path) && access(path.c_str(), W_OK) == 0) return "";
  const fs::path cache = CacheFolder();
  if (cache.empty()) {
    throw InputError("{}: its graph must be kept in a cache; set XDG_CACHE_HOME to a folder for it",
                     folder);
  }
  return cache / "graphs" / fmt::format("{:016x}.onnx", fs::hash_value(path));
}

}  // namespace partita
