#include "io/file_identity.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <filesystem>

namespace partita {

namespace fs = std::filesystem;

std::string ResolvedPath(const std::string& path) {
  constexpr int kMostLinks = 40;  // As in Linux.
  std::error_code error;
  fs::path place = fs::absolute(path, error);
  for (int links = 0; links < kMostLinks; ++links) {
    const fs::path resolved = fs::weakly_canonical(place, error);
    if (error) break;
    place = resolved.has_filename() ? resolved : resolved.parent_path();
    if (!fs::is_symlink(place, error)) break;
    place = place.parent_path() / fs::read_symlink(place, error);
  }
  return place;
}

std::string FileIdentity(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    // Such as "new/../data", which names a file as soon as the folder has been made.
    std::string resolved = ResolvedPath(path);
    if (stat(resolved.c_str(), &status) != 0) return resolved;
  }
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return "";
  return fmt::format("{}:{}", status.st_dev, status.st_ino);
}

}  // namespace partita
