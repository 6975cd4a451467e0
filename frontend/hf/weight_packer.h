#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "frontend/hf/families.h"
#include "io/safetensors.h"

namespace partita::hf {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

// Makes the weight files of a folder from one file of the parameters: it adds the vision tower of
// the folder that the model came from, and cuts a large model into shards.
class WeightPacker {
 public:
  // Keeps the tower's files open, so a later save may replace them. Throws InputError.
  WeightPacker(const std::string& source_folder, const TensorNames& names,
               int64_t most_shard_bytes);

  // Consumes `parameters`, a file named kWeightsFile. Returns the names of the files that stand in
  // its place, with any index last.
  std::vector<std::string> Pack(const std::string& parameters) const;

 private:
  // A parameter's name as the source spells it, so that it goes with the tower's.
  std::string SavedName(const std::string& name) const;

  TensorNames names_;
  int64_t most_shard_bytes_;
  StoredArrays source_;  // Empty for a family without a tower.
  std::map<std::string, std::shared_ptr<const InputFile>> source_files_;
};

}  // namespace partita::hf
