#pragma once

#include <memory>
#include <string>

#include "api/session.h"

namespace partita {

class RunFiles;
class SaveTarget;

// A save that is prepared before training. It finds what would keep it from being written, and
// takes a Hugging Face model's config and tokenizer as they are now. The session must outlive it,
// and all ranks must make the same calls. Errors come as SharedError.
class Saver {
 public:
  // Of a model with adapters it saves only those, unless it is to `merge` them into the weights.
  Saver(Session& session, std::string path, DType dtype = DType::kFloat32, bool merge = false);
  // For a command with more files: it adds what it would replace or remove to `files`, and leaves
  // their check to the caller.
  Saver(Session& session, std::string path, DType dtype, bool merge, RunFiles& files);
  ~Saver();

  // Writes the parameters whole, under the model's own names: as safetensors, or into a copy of the
  // model for a path that ends in ".onnx". A Hugging Face model goes into a folder, and adapters
  // into PEFT's, unless the path names a file of weights. The first rank holds a few megabytes at a
  // time. If a weight that trains is not finite, nothing is written.
  void Save() const;

 private:
  void Prepare(RunFiles& files);

  Session& session_;
  std::string path_;
  DType dtype_;
  bool merge_;
  std::unique_ptr<SaveTarget> target_;  // On the first rank.
};

// The same at once.
void SaveWeights(Session& session, const std::string& path, DType dtype = DType::kFloat32,
                 bool merge = false);

}  // namespace partita
