#include "frontend/onnx/import.h"

#include <utility>

#include "frontend/input_shapes.h"
#include "frontend/onnx/convert.h"
#include "frontend/onnx/lower_graph.h"
#include "frontend/onnx/tied_copies.h"

namespace partita {

Model LoadOnnx(const std::string& path, const ModelOptions& options) {
  frontend::OnnxModel source = frontend::ReadOnnxModel(path);
  if (source.metadata.contains(frontend::kConvertedVersion)) {
    throw InputError(
        "{}: is the graph of a converted folder, and holds no weights; put it beside that "
        "folder's config.json, as partita.onnx",
        path);
  }
  // First, as no choice of dimensions can mend it.
  RequireSupportedOps(source);
  for (const DeclaredInput& input : source.inputs) {
    if (input.dims.empty()) {
      throw InputError(
          "{}: input '{}' is a single number, but every input needs one row for each "
          "example; give it a batch dimension, or make it a constant",
          path, input.name);
    }
  }
  if (source.inputs.empty()) throw InputError("{}: the model has no input", path);
  std::vector<std::string> warnings;
  const std::vector<Shape> shapes = ResolveInputShapes(path, source.inputs, options, warnings);
  std::map<std::string, TiedCopy> copies;
  if (!options.as_exported) copies = TieCopies(source);
  Model model = ConvertOnnx(source, shapes, options);
  model.copies = std::move(copies);
  for (size_t i = 0; i < model.graph.outputs.size(); ++i) {
    if (NumElements(model.graph.tensors[model.graph.outputs[i]].shape) == 0) {
      throw InputError("{}: output '{}' has no elements for inputs of these sizes", path,
                       source.graph.outputs[i]);
    }
  }
  model.warnings.insert(model.warnings.begin(), warnings.begin(), warnings.end());
  return model;
}

}  // namespace partita
