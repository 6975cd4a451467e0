#pragma once

// Finding a model's parameters in safetensors files, and writing them there.

#include <optional>
#include <string>
#include <vector>

#include "frontend/model.h"
#include "frontend/same_values.h"
#include "io/safetensors.h"

namespace partita {

// What transformers and PEFT call the files of their folders.
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
inline constexpr const char* kShardFiles = "model-*-of-*.safetensors";  // A glob.
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
// The graph that `python -m partita convert` adds to a folder.
inline constexpr const char* kConvertedFile = "partita.onnx";

// The folder that a file lies in, which may be ".".
std::string FolderOf(const std::string& path);

// The file in which transformers would look for a folder's weights, if it is there.
std::optional<std::string> FindWeightsFile(const std::string& folder);

// The tensors of a safetensors file, or of all the files that a ".json" index names. They
// may be in FP8.
StoredArrays ReadWeightsFile(const std::string& path);

WeightReader ReaderOf(StoredArrays located);

struct SavedTensor {
  std::string name;
  DType dtype = DType::kFloat32;
  LazyTensor values;

  int64_t bytes() const { return NumElements(values.shape) * SizeOf(dtype); }
};

// These two refer to `weights`, which must outlive their results.
SavedTensor TensorToSave(const std::string& name, const TensorType& type,
                         const WeightReader& weights);
// As the model's files hold them.
std::vector<SavedTensor> ParametersToSave(const Model& model, DType dtype,
                                          const WeightReader& weights);

// It reads them in order, a few megabytes at a time.
void WriteTensors(const std::string& path, const std::vector<SavedTensor>& tensors);

}  // namespace partita
