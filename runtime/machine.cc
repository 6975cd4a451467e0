#include "runtime/machine.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <optional>
#include <string_view>

namespace partita {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kKibibyte = 1024;

struct CgroupFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> caches;  // In memory.stat. The kernel drops them when it must.
};

constexpr std::array<CgroupFiles, 2> kCgroupVersions = {
    {{"memory.limit_in_bytes",
      "memory.usage_in_bytes",
      {"total_active_file", "total_inactive_file"}},
     {"memory.max", "memory.current", {"active_file", "inactive_file"}}}};

std::optional<int64_t> NumberAfter(std::string_view key, const fs::path& path) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (int64_t number = 0; word == key && file >> number) return number;
  }
  return std::nullopt;
}

}  // namespace

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

std::vector<fs::path> CgroupFolders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

int64_t AvailableMemoryBytes(const fs::path& root) {
  const std::optional<int64_t> kibibytes = NumberAfter("MemAvailable:", root / "proc/meminfo");
  int64_t bytes =
      kibibytes ? *kibibytes * kKibibyte : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : CgroupFolders(root)) {
    for (const CgroupFiles& files : kCgroupVersions) {
      int64_t limit = 0, used = 0;
      if (!(std::ifstream(folder / files.limit) >> limit)) continue;  // It is absent, or "max".
      std::ifstream(folder / files.usage) >> used;
      for (const char* cache : files.caches)
        used -= NumberAfter(cache, folder / "memory.stat").value_or(0);
      bytes = std::min(bytes, limit - std::clamp<int64_t>(used, 0, limit));
    }
  }
  return bytes;
}

}  // namespace partita
