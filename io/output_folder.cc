#include "io/output_folder.h"

#include <unistd.h>

#include <filesystem>

#include "graph/error.h"

namespace partita {

namespace fs = std::filesystem;

OutputFolder::OutputFolder(const std::string& path) {
  std::error_code error;
  for (fs::path place = path; place.has_relative_path() && !fs::exists(place, error);
       place = place.parent_path()) {
    made_.push_back(place);
  }
  fs::create_directories(path, error);
  if (!error) return;
  RemoveIfEmpty();
  throw InputError("{}: the folder cannot be made ({}); name one that you can write to", path,
                   error.message());
}

OutputFolder::~OutputFolder() { RemoveIfEmpty(); }

void OutputFolder::RemoveIfEmpty() const {
  for (const std::string& folder : made_) rmdir(folder.c_str());
}

}  // namespace partita
