#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace partita {

// The folder of one run's checkpoints, which one process holds at a time. A checkpoint is written
// as a draft, and comes and goes by one rename, so a kill at any moment leaves only whole ones.
class CheckpointFolder {
 public:
  // Makes and locks it, and removes the drafts that a killed job left. Throws InputError.
  explicit CheckpointFolder(std::string path);
  ~CheckpointFolder();
  CheckpointFolder(const CheckpointFolder&) = delete;
  CheckpointFolder& operator=(const CheckpointFolder&) = delete;

  // Those of the checkpoints, newest first.
  std::vector<int64_t> Steps() const;

  // The path of a new, empty folder.
  std::string NewDraft() const;
  // The draft's files must be on disk already.
  void Publish(const std::string& draft, int64_t step) const;
  void RemoveDrafts() const;
  void KeepNewest(int count) const;
  // Renames a checkpoint so that it no longer counts as one, and returns its new path.
  std::string SetAside(int64_t step) const;

 private:
  std::string path_;
  int lock_ = -1;
};

std::string CheckpointPath(const std::string& folder, int64_t step);

}  // namespace partita
