#include "ops_info/ops/experts_activation.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

using Kind = Formula::Instruction::Kind;

// The gradient of each of the graph's present tensors, or an empty value where it is zero.
std::vector<Value> Differentiate(Value result, Value seed) {
  GraphBuilder& builder = result.builder();
  const Graph graph = builder.graph();
  std::vector<Value> gradients(graph.tensors.size());
  gradients[result.id()] = seed;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const TensorId output = node->outputs[0];
    if (!gradients[output]) continue;
    const OpInfo& info = InfoOf(node->op);
    Backward backward{node->attributes, {}, {builder.ValueOf(output)}, {gradients[output]}};
    for (const TensorId t : node->inputs) {
      backward.wanted.push_back(graph.tensors[t].kind != TensorKind::kConstant &&
                                info.Differentiable(backward.inputs.size()));
      backward.inputs.push_back(builder.ValueOf(t));
    }
    const std::vector<Value> parts = info.Gradient(backward);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i] || !backward.wanted[i]) continue;
      Value& sum = gradients[node->inputs[i]];
      sum = sum ? sum + parts[i] : parts[i];
    }
  }
  return gradients;
}

// Writes what a graph of scalars needs for some of its tensors as a formula.
class FormulaWriter {
 public:
  FormulaWriter(const Graph& graph, const std::vector<Value>& inputs)
      : graph_(graph), formula_{{1}, static_cast<int>(inputs.size())} {
    for (int i = 0; i < formula_.inputs; ++i) values_[inputs[i].id()] = i;
  }

  Formula Yielding(const std::vector<Value>& results) {
    for (const Value result : results) {
      const int value = result ? ValueOf(result.id()) : Constant(0);
      // Each result must be an instruction of its own.
      const bool is_taken =
          value < formula_.inputs ||
          std::ranges::count(formula_.results, value, &Formula::Result::value) > 0;
      formula_.results.push_back({is_taken ? formula_.Add({Kind::kCopy, {value}}) : value});
    }
    return std::move(formula_);
  }

 private:
  int Constant(double number) {
    const auto [entry, is_new] = constants_.try_emplace(number);
    if (is_new) entry->second = formula_.Add({.kind = Kind::kConstant, .constant = number});
    return entry->second;
  }

  int ValueOf(TensorId t) {
    if (const auto known = values_.find(t); known != values_.end()) return known->second;
    const Tensor& tensor = graph_.tensors[t];
    if (!tensor.shape.empty() ||
        (tensor.kind != TensorKind::kConstant && tensor.kind != TensorKind::kComputed)) {
      throw InputError("an expert's activation may read only its projections and scalars");
    }
    if (tensor.kind == TensorKind::kConstant) return Constant(tensor.value.ToDoubles()[0]);
    const Node& node = graph_.nodes[tensor.producer];
    const std::optional<Formula> own =
        InfoOf(node.op).AsFormula(WholeCall(node.op, TypesOf(graph_, node)));
    if (!own || own->dropout || own->results[0].summed)
      throw InputError("an expert's activation must be elementwise, which {} is not", node.op);
    std::vector<int> renamed;
    for (const TensorId input : node.inputs) renamed.push_back(ValueOf(input));
    for (Formula::Instruction instruction : own->instructions) {
      for (int& operand : instruction.operands) operand = renamed[operand];
      renamed.push_back(formula_.Add(std::move(instruction)));
    }
    return values_[t] = renamed[own->results[0].value];
  }

  const Graph& graph_;
  Formula formula_;
  std::map<TensorId, int> values_;
  std::map<double, int> constants_;
};

}  // namespace

ExpertsActivation TraceActivation(const ExpertFunction& function, int projections) {
  GraphBuilder builder;
  std::vector<Value> inputs;
  for (int p = 0; p < projections; ++p)
    inputs.push_back(builder.Input(fmt::format("projection{}", p), DType::kFloat64, {}));
  const Value value = function(inputs);
  if (!value || &value.builder() != &builder || !IsFloat(value.dtype()))
    throw InputError("an expert's activation must be a float that is made of its projections");
  ExpertsActivation activation{FormulaWriter(builder.graph(), inputs).Yielding({value})};

  const Value seed = builder.Input("gradient", value.dtype(), {});
  const std::vector<Value> gradients = Differentiate(value, seed);
  std::vector<Value> results = {value};
  for (const Value input : inputs) results.push_back(gradients[input.id()]);
  inputs.push_back(seed);
  activation.gradient = FormulaWriter(builder.graph(), inputs).Yielding(results);
  return activation;
}

}  // namespace partita
