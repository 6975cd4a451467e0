#include "tests/ops_info/ops/function_checks.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"
#include "tests/support/arrays.h"
#include "tests/support/evaluate.h"

namespace partita {
namespace {

// A graph whose inputs have values.
struct Bound {
  explicit Bound(const std::vector<Array>& arrays) {
    for (const Array& array : arrays) {
      const std::string name = "x" + std::to_string(inputs.size());
      inputs.push_back(builder.Input(name, array.dtype(), array.shape()));
      leaves[name] = array;
    }
  }

  GraphBuilder builder;
  Values inputs;
  std::map<std::string, Array> leaves = {{"random_key", Array::FromInts({3}, {7, 3, 0})}};
};

// Returns the gradient of each tensor that exists so far.
Values Backpropagate(Value result, Value seed) {
  GraphBuilder& builder = result.builder();
  const Graph forward = builder.graph();
  Values gradients(forward.tensors.size());
  gradients[result.id()] = seed;
  for (auto node = forward.nodes.rbegin(); node != forward.nodes.rend(); ++node) {
    const OpInfo& info = InfoOf(node->op);
    Backward backward{.attributes = node->attributes};
    for (const TensorId t : node->inputs) {
      const Tensor& tensor = forward.tensors[t];
      backward.wanted.push_back(IsFloat(tensor.dtype) && tensor.kind != TensorKind::kConstant &&
                                info.Differentiable(backward.inputs.size()));
      backward.inputs.push_back(builder.ValueOf(t));
    }
    bool reached = false;
    for (const TensorId t : node->outputs) {
      backward.outputs.push_back(builder.ValueOf(t));
      backward.output_gradients.push_back(gradients[t]);
      if (gradients[t]) reached = true;
    }
    if (!reached || std::ranges::count(backward.wanted, true) == 0) continue;
    const Values parts = info.Gradient(backward);
    for (size_t i = 0; i < parts.size(); ++i) {
      Value& total = gradients[node->inputs[i]];
      if (backward.wanted[i] && parts[i]) total = total ? total + parts[i] : parts[i];
    }
  }
  return gradients;
}

Array Moved(const Array& x, const Array& direction, double distance) {
  std::vector<double> values = x.ToDoubles();
  for (size_t i = 0; i < values.size(); ++i) values[i] += distance * direction.values<double>()[i];
  return Array::FromDoubles(x.shape(), values);
}

// The sum of weights * (a - b). Equal infinities do not differ.
double WeightedDifference(const Array& weights, const Array& a, const Array& b) {
  const auto w = weights.values<double>();
  const auto first = a.values<double>();
  const auto second = b.values<double>();
  double sum = 0;
  for (size_t i = 0; i < w.size(); ++i) {
    if (first[i] != second[i]) sum += w[i] * (first[i] - second[i]);
  }
  return sum;
}

}  // namespace

Array ResultOf(const Function& function, const std::vector<Array>& inputs) {
  Bound bound(inputs);
  bound.builder.Output(function(bound.inputs));
  return EvaluateGraph(bound.builder.graph(), bound.leaves)[0];
}

std::vector<Array> GradientsOf(const Function& function, const std::vector<Array>& inputs,
                               const Array& weights) {
  Bound bound(inputs);
  const Value result = function(bound.inputs);
  const Values gradients = Backpropagate(result, bound.builder.Constant(weights));
  for (const Value& input : bound.inputs) {
    const Value gradient = gradients[input.id()];
    bound.builder.Output(gradient ? gradient
                                  : Full(bound.builder, input.shape(), 0, input.dtype()));
  }
  return EvaluateGraph(bound.builder.graph(), bound.leaves);
}

void ExpectGradientsMatchDifferences(const Function& function, const std::vector<Array>& inputs,
                                     const std::vector<int>& skipped) {
  constexpr double kStep = 1e-6;
  const Array weights = RandomArray({DType::kFloat64, ResultOf(function, inputs).shape()}, 99);
  const std::vector<Array> gradients = GradientsOf(function, inputs, weights);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (inputs[i].dtype() != DType::kFloat64 || std::ranges::count(skipped, i) > 0) continue;
    ASSERT_EQ(gradients[i].shape(), inputs[i].shape()) << "input " << i;
    // A random direction tests every element at once.
    for (const uint64_t seed : {100, 101, 102}) {
      const Array direction = RandomArray({DType::kFloat64, inputs[i].shape()}, seed);
      const auto result_at = [&](double distance) {
        std::vector<Array> moved = inputs;
        moved[i] = Moved(inputs[i], direction, distance);
        return ResultOf(function, moved);
      };
      const double measured =
          WeightedDifference(weights, result_at(kStep), result_at(-kStep)) / (2 * kStep);
      const double derived =
          WeightedDifference(direction, gradients[i], Array(DType::kFloat64, inputs[i].shape()));
      EXPECT_NEAR(derived, measured, 1e-6 * (1 + std::abs(measured))) << "input " << i;
    }
  }
}

}  // namespace partita
