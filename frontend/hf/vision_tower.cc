#include "frontend/hf/vision_tower.h"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "frontend/hf/config.h"
#include "frontend/hf/families.h"
#include "frontend/weight_files.h"
#include "graph/error.h"
#include "io/glob.h"

namespace partita::hf {

void RequireNoTowerLost(const std::string& config_path, const std::string& target, bool is_folder) {
  const std::optional<std::string> replaced = is_folder ? FindWeightsFile(target) : target;
  if (!replaced || !std::filesystem::is_regular_file(*replaced)) return;
  const Family* family = FindFamily(Config(config_path).Text("model_type", ""));
  if (family == nullptr || family->names.vision.empty()) return;
  const auto holds_tower = [&](const std::optional<std::string>& file) {
    return file && std::ranges::any_of(ReadWeightsFile(*file), [&](const auto& stored) {
             return MatchesAnyGlob(family->names.vision, stored.first);
           });
  };
  if (is_folder && holds_tower(FindWeightsFile(FolderOf(config_path)))) return;
  if (!holds_tower(replaced)) return;
  throw InputError(
      "`save` {}: it holds a vision tower, which this save would lose. Save under another name, or "
      "train the folder that has the tower and save to a folder",
      target);
}

}  // namespace partita::hf
