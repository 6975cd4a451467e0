#pragma once

#include <string>

namespace partita {

// New files for a folder, which wait inside it until all are written. What has not been published
// in the end is removed.
class DraftFolder {
 public:
  explicit DraftFolder(const std::string& folder);
  ~DraftFolder();
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;

  const std::string& path() const { return path_; }
  // Where to write a file, which may lie in a subfolder.
  std::string PathOf(const std::string& name) const;
  // A link is replaced, and not followed: in transformers' cache, other models share its target.
  void Publish(const std::string& name) const;

 private:
  std::string folder_;
  std::string path_;
};

// Throws the InputError that publishing a file at `path` would, and changes nothing.
void RequirePublishable(const std::string& path);

}  // namespace partita
