#include "ops_info/builder.h"

#include <utility>

#include "ops_info/op_info.h"

namespace partita {

const Tensor& Value::tensor() const {
  PARTITA_CHECK(builder_ != nullptr);
  return builder_->graph().tensors[id_];
}

GraphBuilder::Scope::Scope(GraphBuilder& builder, std::string_view name)
    : builder_(builder), outer_length_(builder.prefix_.size()) {
  if (!name.empty()) builder.prefix_.append(name).push_back('/');
}

GraphBuilder::GraphBuilder(Graph graph) : graph_(std::move(graph)) {
  for (const Node& node : graph_.nodes) name_uses_[node.name] = 1;
  for (const Tensor& tensor : graph_.tensors) name_uses_[tensor.name] = 1;
  for (const TensorId key : graph_.TensorsOfKind(TensorKind::kRandomKey)) random_key_ = key;
}

Value GraphBuilder::Input(std::string name, DType dtype, Shape shape) {
  return AddNamedLeaf({std::move(name), dtype, std::move(shape), TensorKind::kInput});
}

Value GraphBuilder::Parameter(std::string name, Shape shape, bool trainable, DType dtype) {
  return AddNamedLeaf(
      {std::move(name), dtype, std::move(shape), TensorKind::kParameter, kNone, trainable});
}

Value GraphBuilder::Constant(Array value) {
  Tensor tensor{"", value.dtype(), value.shape(), TensorKind::kConstant};
  tensor.value = std::move(value);
  return AddTensor(std::move(tensor));
}

Value GraphBuilder::Scalar(double value, DType dtype) {
  return Constant(Array::FromDoubles({}, {value}, dtype));
}

Value GraphBuilder::RandomKey() {
  if (random_key_ == kNone) {
    random_key_ = AddTensor({"random_key", DType::kInt64, {3}, TensorKind::kRandomKey}).id();
  }
  return ValueOf(random_key_);
}

std::vector<Value> GraphBuilder::ApplyMany(std::string_view op, const std::vector<Value>& inputs,
                                           Attributes attributes) {
  return AddNode({prefix_ + std::string(op), std::string(op), std::move(attributes)}, inputs);
}

Value GraphBuilder::Apply(std::string_view op, const std::vector<Value>& inputs,
                          Attributes attributes) {
  const std::vector<Value> outputs = ApplyMany(op, inputs, std::move(attributes));
  PARTITA_CHECK(outputs.size() == 1);
  return outputs[0];
}

std::vector<Value> GraphBuilder::ApplyLike(const Node& node, const std::vector<Value>& inputs) {
  return AddNode({node.name, node.op, node.attributes}, inputs);
}

void GraphBuilder::Output(Value value) { graph_.outputs.push_back(value.id()); }

void GraphBuilder::Update(Value parameter, Value value) {
  PARTITA_CHECK(parameter.tensor().kind == TensorKind::kParameter);
  PARTITA_CHECK(parameter.shape() == value.shape());
  graph_.updates.push_back({parameter.id(), value.id()});
}

Value GraphBuilder::AddTensor(Tensor tensor) {
  graph_.tensors.push_back(std::move(tensor));
  return ValueOf(graph_.tensors.size() - 1);
}

Value GraphBuilder::AddNamedLeaf(Tensor tensor) {
  if (!name_uses_.emplace(tensor.name, 1).second) {
    throw InputError("the name '{}' is used twice", tensor.name);
  }
  return AddTensor(std::move(tensor));
}

std::vector<Value> GraphBuilder::AddNode(Node node, const std::vector<Value>& inputs) {
  node.name = UniqueName(node.name);
  std::vector<TensorType> input_types;
  for (const Value& input : inputs) {
    PARTITA_CHECK(input && &input.builder() == this);
    node.inputs.push_back(input.id());
    input_types.push_back(input.tensor().type());
  }
  std::vector<TensorType> types;
  try {
    types = InfoOf(node.op).Infer(node.attributes, input_types);
  } catch (const InputError& error) {
    throw InputError("{}: {}", node.name, error.what());
  }
  std::vector<Value> outputs;
  for (TensorType& type : types) {
    std::string name = node.name;
    if (types.size() > 1) name = UniqueName(fmt::format("{}:{}", name, outputs.size()));
    outputs.push_back(AddTensor({std::move(name), type.dtype, std::move(type.shape),
                                 TensorKind::kComputed, static_cast<NodeId>(graph_.nodes.size())}));
    node.outputs.push_back(outputs.back().id());
  }
  graph_.nodes.push_back(std::move(node));
  return outputs;
}

std::string GraphBuilder::UniqueName(const std::string& wanted) {
  std::string name = wanted;
  while (!name_uses_.emplace(name, 1).second) {
    name = fmt::format("{}_{}", wanted, name_uses_[wanted]++);
  }
  return name;
}

}  // namespace partita
