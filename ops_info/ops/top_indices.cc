#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// NaN counts as larger than any number.
template <typename T>
bool Below(T a, T b) {
  return a < b || (std::isnan(b) && !std::isnan(a));
}

class TopIndicesInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "The indices of the k largest or smallest values along one axis, best first.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    ExpectNumber(inputs[0], "the input");
    const int axis = CheckedAxis(attributes, inputs[0]);
    const int64_t k = attributes.Int("k");
    Shape shape = inputs[0].shape;
    if (k < 0 || k > shape[axis]) {
      throw InputError("cannot take {} values from axis {} of {}", k, axis, ToString(inputs[0]));
    }
    shape[axis] = k;
    return {{DType::kInt64, shape}};
  }

  Signature Factors(const OpTypes& types) const override {
    const int axis = types.attributes.Int("axis");
    Signature signature;
    signature.inputs = signature.outputs = {AddDims(signature, types.inputs[0].shape, axis)};
    signature.outputs[0][axis] = {
        signature.Add("k", types.outputs[0].shape[axis], FactorKind::kWhole)};
    return signature;
  }

  Work WorkOf(const OpTypes& types) const override {
    const double comparisons = std::log2(1 + types.attributes.Int("k"));
    return {comparisons * NumElements(types.inputs[0].shape), OperandBytes(types)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const AroundAxis in(inputs[0].shape(), call.attributes.Int("axis"));
    const AroundAxis out(outputs[0].shape(), call.attributes.Int("axis"));
    const bool largest = call.attributes.Flag("largest");
    const auto indices = outputs[0].values<int64_t>();
    std::vector<int64_t> order(in.extent);
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto x = inputs[0].values<T>();
      for (int64_t line = 0; line < in.lines(); ++line) {
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
          const T a = x[in.Offset(line, i)];
          const T b = x[in.Offset(line, j)];
          return largest ? Below(b, a) : Below(a, b);
        });
        for (int64_t i = 0; i < out.extent; ++i) indices[out.Offset(line, i)] = order[i];
      }
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({5, 37})}, {{"axis", 1}, {"k", 3}, {"largest", 1}}},
            {{Floats({3, 6, 4})}, {{"axis", 1}, {"k", 6}, {"largest", 0}}},
            {{Floats({7, 3}, 2, 2)}, {{"axis", 0}, {"k", 1}, {"largest", 1}}},
            {{Ints({4, 9}, -2, 2)}, {{"axis", 1}, {"k", 5}, {"largest", 1}}},
            {{Ints({9, 2}, -2, 2)}, {{"axis", 0}, {"k", 4}, {"largest", 0}}}};
  }

  bool Differentiable(int input) const override { return false; }
};

const bool kRegistered = RegisterOp("TopIndices", std::make_unique<TopIndicesInfo>());

}  // namespace

Value TopIndices(Value x, int axis, int64_t k, bool largest) {
  return x.builder().Apply(
      "TopIndices", {x}, {{"axis", NormalizeAxis(axis, x.rank())}, {"k", k}, {"largest", largest}});
}

}  // namespace partita
