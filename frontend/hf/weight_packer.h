#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "frontend/weight_files.h"

namespace partita::hf {

inline constexpr int64_t kMostShardBytes = 5'000'000'000;

// Writes a model's parameters with all else that its own weight files hold for it, such as the
// vision tower of a family that has one.
class WeightPacker {
 public:
  // Keeps the tower's files open, so a later save may replace them. Throws InputError.
  explicit WeightPacker(const Model& model);

  // Throws InputError if `file` holds what a save would not put back: a tower that this lacks, or
  // the model's own layers that predict further tokens.
  void RequireNothingLost(const std::string& file) const;
  // The same for a save of that file alone, which leaves any config beside it as it is.
  void RequireReplaceable(const std::string& file) const;

  void WriteFile(const std::string& path, std::vector<SavedTensor> parameters) const;
  // Cuts a large model into shards. Returns the names of the files, with any index last.
  std::vector<std::string> WriteFolder(const std::string& folder,
                                       std::vector<SavedTensor> parameters,
                                       int64_t most_shard_bytes) const;

 private:
  void Carry(const StoredArrays& arrays);
  // Under the names that the source has, so that they go with the tower's.
  std::vector<SavedTensor> WithTower(std::vector<SavedTensor> parameters) const;

  std::string config_path_;
  std::vector<std::string> tower_globs_;
  std::map<std::string, std::string> source_names_;  // Of parameters, where they differ.
  std::vector<SavedTensor> tower_;
};

}  // namespace partita::hf
