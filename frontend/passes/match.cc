#include "frontend/passes/match.h"

#include <cmath>

#include "ops_info/ops/functions.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita::frontend {

Site SiteOf(GraphBuilder& builder, NodeId id) {
  const Node& node = builder.graph().nodes[id];
  Site site{id, node.op, node.attributes};
  for (const TensorId input : node.inputs) site.inputs.push_back(builder.ValueOf(input));
  for (const TensorId output : node.outputs) site.outputs.push_back(builder.ValueOf(output));
  return site;
}

std::optional<Site> ProducerOf(Value value, std::string_view op) {
  const NodeId id = value.tensor().producer;
  if (id == kNone) return std::nullopt;
  if (!op.empty() && value.builder().graph().nodes[id].op != op) return std::nullopt;
  return SiteOf(value.builder(), id);
}

bool IsElementwise(std::string_view op) {
  return op == "Where" || op == "Cast" || ScalarOpNamed(op).has_value();
}

bool IsConstant(Value value) { return value.tensor().kind == TensorKind::kConstant; }

int64_t SizeOf(Value value) { return NumElements(value.tensor().shape); }

Value Unexpanded(Value value) {
  const std::optional<Site> expand = ProducerOf(value, "Expand");
  return expand ? WithRank(expand->inputs[0], value.rank()) : value;
}

std::optional<double> ScalarOf(Value value) {
  if (const std::optional<Site> expand = ProducerOf(value, "Expand")) value = expand->inputs[0];
  if (!IsConstant(value) || SizeOf(value) != 1) return std::nullopt;
  return value.tensor().value.ToDoubles()[0];
}

bool Near(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(b); }

bool IsScalar(Value value, double number) { return ScalarOf(value) == number; }

std::optional<Scaled> OuterScale(Value value) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || !IsFloat(value.dtype()) || (site->op != "Mul" && site->op != "Div")) {
    return std::nullopt;
  }
  for (int i = 0; i < (site->op == "Mul" ? 2 : 1); ++i) {
    const std::optional<double> scalar = ScalarOf(site->inputs[1 - i]);
    if (scalar && std::isnormal(*scalar) && site->inputs[i].shape() == value.shape()) {
      return Scaled{site->inputs[i], site->op == "Mul" ? *scalar : 1 / *scalar};
    }
  }
  return std::nullopt;
}

Scaled AllScales(Value value) {
  constexpr int kMaxScales = 4;
  Scaled scaled{value};
  for (int i = 0; i < kMaxScales; ++i) {
    const std::optional<Scaled> outer = OuterScale(scaled.base);
    if (!outer) break;
    scaled = {outer->base, scaled.factor * outer->factor};
  }
  return scaled;
}

std::optional<Part> PartOf(Value value) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || (site->op != "Slice" && site->op != "Split")) return std::nullopt;
  const int axis = site->attributes.Int("axis");
  Part part{.whole = site->inputs[0], .axis = axis, .count = value.dim(axis)};
  if (site->op == "Slice") {
    part.start = site->attributes.Int("start");
    part.step = site->attributes.Int("step");
  } else {
    for (int i = 0; site->outputs[i].id() != value.id(); ++i) {
      part.start += site->outputs[i].dim(axis);
    }
  }
  return part;
}

Value WithRank(Value value, int rank) {
  if (value.rank() >= rank) return value;
  Shape shape = value.shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  if (IsConstant(value)) return value.builder().Constant(value.tensor().value.Reshaped(shape));
  return Reshape(value, shape);
}

}  // namespace partita::frontend
