#include "frontend/load.h"

#include <algorithm>
#include <string_view>

#include "frontend/hf/import.h"
#include "frontend/onnx/import.h"
#include "io/file.h"

namespace partita {

Model LoadModel(const std::string& path, const ModelOptions& options) {
  if (HuggingFaceConfigOf(path)) return LoadHuggingFace(path, options);
  for (const std::string_view extension : {".safetensors", ".bin", ".pt", ".pth", ".gguf"}) {
    if (HasExtension(path, extension)) {
      throw InputError(
          "{}: is not a model that partita reads; name an ONNX export, or a Hugging Face "
          "config.json or its folder",
          path);
    }
  }
  return LoadOnnx(path, options);
}

bool TakesDocuments(const Graph& graph) {
  return std::ranges::count(graph.tensors, kDocumentStartsInput, &Tensor::name) > 0;
}

}  // namespace partita
