#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <vector>

#include "frontend/onnx/import.h"
#include "tests/frontend/passes/checks.h"
#include "tests/io/scratch.h"

namespace partita {

// `text` is a graph in ONNX's text syntax, and then any functions.
onnx::ModelProto ParseModel(const std::string& text, int opset = 20);

// Adds a float initializer, stored as raw bytes, that holds 0, 1, 2, ...
onnx::TensorProto& AddCountingTensor(onnx::ModelProto& model, const std::string& name,
                                     const Shape& shape);
// Points the tensor at the start of another file, and gives the bytes that it held.
std::string MakeExternal(onnx::TensorProto& tensor, const std::string& location);

Array Floats(const Shape& shape, const std::vector<double>& values);

// Every tensor of the model's graph, from its own weights.
std::vector<Array> EvaluateModel(const Model& model, std::map<std::string, Array> inputs);
std::vector<double> FirstOutput(const Model& model, const std::map<std::string, Array>& inputs);

class OnnxTest : public testing::Test {
 protected:
  Model Load(const onnx::ModelProto& model, const ModelOptions& options = {}) const {
    return LoadOnnx(scratch_.Write("model.onnx", model.SerializeAsString()), options);
  }
  Model Load(const std::string& text, const ModelOptions& options = {}) const {
    return Load(ParseModel(text), options);
  }

  Scratch scratch_;
};

}  // namespace partita
