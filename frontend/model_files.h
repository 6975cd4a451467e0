#pragma once

// Which files a model and its weights are made of.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"

namespace partita {

// What a file is to a model. A save may replace a file only by another of the same part.
enum class ModelPart : uint8_t {
  kNone,
  kOnnx,
  kOnnxData,
  kWeights,     // One safetensors file.
  kShard,       // Or an index of shards.
  kFolderFile,  // The config, or a file of the tokenizer.
  kAdapter,     // A PEFT folder's config or weights.
};

struct ModelPartFile {
  std::string path;
  ModelPart part = ModelPart::kNone;
};

// The config of a Hugging Face model. Nothing for any other.
std::optional<std::string> ConfigPathOf(const Model& model);

// These two also list names that would be read if a file had them. They leave a file that cannot be
// read for its reader to report.
std::vector<ModelPartFile> FilesOfModel(const Model& model);
// `path` is a safetensors file, an index of several, or a folder with either.
std::vector<ModelPartFile> FilesOfWeights(const std::string& path);

}  // namespace partita
