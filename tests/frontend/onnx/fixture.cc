#include "tests/frontend/onnx/fixture.h"

#include <onnx/defs/parser.h>

#include <numeric>

#include "tests/support/evaluate.h"

namespace partita {

onnx::ModelProto ParseModel(const std::string& text, int opset) {
  const std::string whole =
      fmt::format(R"(<ir_version: 10, opset_import: ["": {}, "local": 1]> {})", opset, text);
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, whole.c_str());
  if (!status.IsOK()) throw std::runtime_error(status.ErrorMessage());
  return model;
}

onnx::TensorProto& AddCountingTensor(onnx::ModelProto& model, const std::string& name,
                                     const Shape& shape) {
  std::vector<float> values(NumElements(shape));
  std::iota(values.begin(), values.end(), 0);
  onnx::TensorProto& tensor = *model.mutable_graph()->add_initializer();
  tensor.set_name(name);
  tensor.set_data_type(onnx::TensorProto::FLOAT);
  tensor.mutable_dims()->Add(shape.begin(), shape.end());
  tensor.set_raw_data(values.data(), values.size() * sizeof(float));
  return tensor;
}

std::string MakeExternal(onnx::TensorProto& tensor, const std::string& location) {
  std::string bytes = tensor.raw_data();
  tensor.clear_raw_data();
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  onnx::StringStringEntryProto& entry = *tensor.add_external_data();
  entry.set_key("location");
  entry.set_value(location);
  return bytes;
}

Array Floats(const Shape& shape, const std::vector<double>& values) {
  return Array::FromDoubles(shape, values, DType::kFloat32);
}

std::vector<Array> EvaluateModel(const Model& model, std::map<std::string, Array> inputs) {
  for (const TensorId id : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = model.graph.tensors[id];
    inputs[parameter.name] = model.weights(parameter.name, Shard::Whole(parameter.shape));
  }
  return EvaluateTensors(model.graph, inputs);
}

std::vector<double> FirstOutput(const Model& model, const std::map<std::string, Array>& inputs) {
  return EvaluateModel(model, inputs)[model.graph.outputs[0]].ToDoubles();
}

}  // namespace partita
