#pragma once

// Writing a folder that transformers' from_pretrained opens.

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace partita {

// The files of the tokenizer and of generation that a folder holds, relative to it.
std::vector<std::string> CompanionFiles(const std::string& folder);

// All of a model's folder but its weights, as it was when this was made.
class FolderContents {
 public:
  // What a save does to a folder, by paths relative to it.
  struct Changes {
    std::vector<std::string> written;  // Besides model.safetensors.
    std::vector<std::string> old_shards;
    std::vector<std::string> old_companions;  // They would pass for parts of this tokenizer.
  };

  // For weights of `dtype`. Throws InputError.
  FolderContents(const std::string& config_path, DType dtype);

  Changes ChangesTo(const std::string& folder) const;
  // These two take a folder that exists. Throws the InputError that Save would.
  void RequireWritableIn(const std::string& folder) const;
  // `write_weights` writes safetensors to the path that it is given. No file is replaced until all
  // are on disk.
  void Save(const std::string& folder,
            const std::function<void(const std::string&)>& write_weights) const;

 private:
  std::map<std::string, std::string> files_;
  bool has_tokenizer_ = false;
};

}  // namespace partita
