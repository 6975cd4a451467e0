#include "io/rename.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

namespace partita {

void RenameDurably(const std::string& from, const std::string& to) {
  std::filesystem::rename(from, to);
  // Not every file system can put a folder on disk, and the name is in place either way, so a
  // failure is no error.
  const std::filesystem::path folder = std::filesystem::absolute(to).parent_path();
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace partita
