#pragma once

// Writing a folder that transformers' from_pretrained opens.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "frontend/hf/weight_packer.h"

namespace partita {

// The files of the tokenizer and of generation that a folder holds, relative to it.
std::vector<std::string> CompanionFiles(const std::string& folder);

// All of a model's folder but the parameters, as it was when this was made.
class FolderContents {
 public:
  // What a save does to a folder, by paths relative to it.
  struct Changes {
    std::vector<std::string> written;  // Besides the weights.
    std::vector<std::string> old_shards;
    std::vector<std::string> old_companions;  // They would pass for parts of this tokenizer.
  };

  // For weights of `dtype`. Throws InputError.
  FolderContents(const Model& model, DType dtype, int64_t most_shard_bytes = hf::kMostShardBytes);

  Changes ChangesTo(const std::string& folder) const;
  // These two take a folder that exists. Throws the InputError that Save would.
  void RequireWritableIn(const std::string& folder) const;
  // The parameters go into shards if they are large. No file is replaced until all are on disk.
  void Save(const std::string& folder, std::vector<SavedTensor> parameters) const;

 private:
  std::map<std::string, std::string> files_;
  hf::WeightPacker packer_;
  int64_t most_shard_bytes_;
  bool has_tokenizer_ = false;
};

}  // namespace partita
