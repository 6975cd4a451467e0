#include "io/draft_folder.h"

#include <fmt/format.h>

#include <filesystem>
#include <random>

#include "io/file.h"
#include "io/rename.h"

namespace partita {

namespace fs = std::filesystem;

DraftFolder::DraftFolder(const std::string& folder)
    : folder_(folder),
      path_(fs::path(folder) / fmt::format(".save.{:08x}.tmp", std::random_device()())) {
  fs::create_directories(path_);
}

DraftFolder::~DraftFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string DraftFolder::PathOf(const std::string& name) const {
  const fs::path path = fs::path(path_) / name;
  fs::create_directories(path.parent_path());
  return path;
}

void DraftFolder::Publish(const std::string& name) const {
  const fs::path target = fs::path(folder_) / name;
  fs::create_directories(target.parent_path());
  RenameDurably(fs::path(path_) / name, target);
}

void RequirePublishable(const std::string& path) {
  if (fs::exists(fs::path(path).parent_path()))
    RequireWritable(path + (fs::is_symlink(path) ? ".new" : ""));
}

}  // namespace partita
