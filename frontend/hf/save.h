#pragma once

// Writing a folder that transformers' from_pretrained opens.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace partita {

namespace hf {
class WeightPacker;
}

inline constexpr int64_t kMostShardBytes = 5'000'000'000;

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
  FolderContents(const std::string& config_path, DType dtype,
                 int64_t most_shard_bytes = kMostShardBytes);

  Changes ChangesTo(const std::string& folder) const;
  // These two take a folder that exists. Throws the InputError that Save would.
  void RequireWritableIn(const std::string& folder) const;
  // `write_weights` writes safetensors to the path that it is given, which become shards if they
  // are large. No file is replaced until all are on disk.
  void Save(const std::string& folder,
            const std::function<void(const std::string&)>& write_weights) const;

 private:
  std::map<std::string, std::string> files_;
  std::shared_ptr<const hf::WeightPacker> packer_;
  bool has_tokenizer_ = false;
};

}  // namespace partita
