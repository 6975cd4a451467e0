#include "ops_info/step/precision.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"
#include "ops_info/step/full_precision.h"

namespace partita {
namespace {

// Masks hold the lowest float32, which must not become infinite: a row of them would give NaN.
Array Saturated(const Array& value, DType dtype) {
  if (!IsHalf(dtype)) return value.CastTo(dtype);
  const double largest = dtype == DType::kFloat16 ? 65504 : 0x1.fep127;
  std::vector<double> values = value.ToDoubles();
  for (double& element : values) {
    if (std::isfinite(element)) element = std::clamp(element, -largest, largest);
  }
  return Array::FromDoubles(value.shape(), values, dtype);
}

class Converter {
 public:
  Converter(const Graph& graph, DType precision)
      : graph_(graph), low_(precision), high_(AccumulatorOf(precision)) {}

  Graph Run() {
    AddLeaves();
    for (const Node& node : graph_.nodes) AddNode(node);
    for (const TensorId output : graph_.outputs) builder_.Output(values_[output]);
    for (const auto& [parameter, value] : graph_.updates) {
      builder_.Update(values_[parameter], As(value, values_[parameter].dtype()));
    }
    return Pruned(builder_.graph());
  }

 private:
  void AddLeaves() {
    std::vector<bool> stays_high(graph_.tensors.size());
    for (const StateUpdate& update : graph_.updates) stays_high[update.parameter] = true;
    for (const Node& node : graph_.nodes) {
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        if (AutocastOf(node, i) == Autocast::kHigh) stays_high[node.inputs[i]] = true;
      }
    }
    for (size_t t = 0; t < graph_.tensors.size(); ++t) {
      const Tensor& tensor = graph_.tensors[t];
      const DType dtype = IsFloat(tensor.dtype) ? high_ : tensor.dtype;
      Value& value = values_.emplace_back();
      switch (tensor.kind) {
        case TensorKind::kInput: value = builder_.Input(tensor.name, dtype, tensor.shape); break;
        case TensorKind::kParameter:
          value = builder_.Parameter(tensor.name, tensor.shape, tensor.trainable,
                                     stays_high[t] ? high_ : low_);
          break;
        case TensorKind::kConstant: value = builder_.Constant(tensor.value.CastTo(dtype)); break;
        case TensorKind::kRandomKey: value = builder_.RandomKey(); break;
        case TensorKind::kComputed: break;
      }
    }
  }

  static Autocast AutocastOf(const Node& node, int input) {
    if (node.attributes.Flag(kFullPrecision)) return Autocast::kHigh;
    return InfoOf(node.op).AutocastOf(node.attributes, input);
  }

  // Constants adapt to the operands beside them.
  DType FollowedType(const Node& node) const {
    bool any_low = false;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Tensor& input = values_[node.inputs[i]].tensor();
      if (!IsFloat(input.dtype) || input.kind == TensorKind::kConstant ||
          AutocastOf(node, i) != Autocast::kFollow) {
        continue;
      }
      if (input.dtype == high_) return high_;
      any_low = true;
    }
    return any_low ? low_ : high_;
  }

  void AddNode(Node node) {
    const DType followed = FollowedType(node);
    std::vector<Value> inputs;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Autocast rule = AutocastOf(node, i);
      inputs.push_back(As(node.inputs[i], rule == Autocast::kFollow ? followed
                                          : rule == Autocast::kLow  ? low_
                                                                    : high_));
    }
    if (node.op == "Cast" && IsFloat(graph_.tensors[node.outputs[0]].dtype)) {
      node.attributes.Set("to", static_cast<int64_t>(high_));
    }
    const std::vector<Value> outputs = builder_.ApplyLike(node, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) values_[node.outputs[i]] = outputs[i];
  }

  Value As(TensorId t, DType dtype) {
    const Value value = values_[t];
    if (!IsFloat(value.dtype()) || value.dtype() == dtype) return value;
    Value& cast = casts_[t];  // A tensor has only one other type to take.
    if (cast) return cast;
    const Tensor& tensor = graph_.tensors[t];
    if (tensor.kind == TensorKind::kConstant) {
      return cast = builder_.Constant(Saturated(tensor.value, dtype));
    }
    const GraphBuilder::Scope scope(builder_, tensor.name);
    return cast = Cast(value, dtype);
  }

  const Graph& graph_;
  const DType low_;
  const DType high_;
  GraphBuilder builder_;
  std::vector<Value> values_;
  std::map<TensorId, Value> casts_;
};

}  // namespace

Graph WithPrecision(const Graph& graph, DType precision) {
  return precision == DType::kFloat32 ? graph : Converter(graph, precision).Run();
}

}  // namespace partita
