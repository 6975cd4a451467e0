#include "frontend/load.h"

#include <algorithm>
#include <filesystem>
#include <string_view>

#include "frontend/converted/import.h"
#include "frontend/hf/config.h"
#include "frontend/hf/import.h"
#include "frontend/hf/token_shape.h"
#include "frontend/needs_conversion.h"
#include "frontend/onnx/import.h"
#include "frontend/weight_files.h"
#include "io/file.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

// What partita builds itself comes first, unless a graph is named or may hold the folder's own
// code.
Model LoadFolder(const std::string& path, const fs::path& config, const ModelOptions& options) {
  if (!options.converted_graph.empty())
    return LoadConverted(path, options.converted_graph, options);
  const fs::path graph = fs::path(config).replace_filename(kConvertedFile);
  const bool is_folder = config.filename() == kConfigFile;
  std::error_code ignored;
  const bool has_graph = is_folder && fs::exists(graph, ignored);
  if (path == graph || (has_graph && hf::Config(config).Has("auto_map")))
    return LoadConverted(path, graph, options);
  try {
    return LoadHuggingFace(path, options);
  } catch (const hf::NotBuiltIn& error) {
    if (!is_folder) {
      throw InputError("{}; put it in a folder as {}, and run `python -m partita convert FOLDER`",
                       error.what(), kConfigFile);
    }
    if (!has_graph) throw NeedsConversion(error.what(), FolderOf(config), hf::SequenceOf(options));
  }
  return LoadConverted(path, graph, options);
}

}  // namespace

Model LoadModel(const std::string& path, const ModelOptions& options) {
  if (const std::optional<std::string> config = HuggingFaceConfigOf(path))
    return LoadFolder(path, *config, options);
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
