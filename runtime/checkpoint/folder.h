#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/output_folder.h"

namespace partita {

// The folder of one run's checkpoints, which one process holds at a time. A checkpoint is written
// as a draft, and comes and goes by one rename, so a kill at any moment leaves only whole ones.
class CheckpointFolder {
 public:
  // Makes and locks it, and removes the drafts that a killed job left. Throws InputError.
  explicit CheckpointFolder(std::string path);
  // If nothing was published, it removes the lock and the folders that it made.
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
  OutputFolder folder_;
  int lock_ = -1;
  mutable bool lock_stays_ = false;
};

std::string CheckpointPath(const std::string& folder, int64_t step);
// Those of a folder's checkpoints, newest first. It takes no lock, and the folder may be absent.
std::vector<int64_t> CheckpointSteps(const std::string& folder);
// Whether an entry of the folder with this name is one that CheckpointFolder may replace or remove.
bool IsCheckpointName(const std::string& name);

}  // namespace partita
