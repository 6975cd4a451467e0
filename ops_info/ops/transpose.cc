#include <algorithm>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

template <typename T>
std::vector<T> Permuted(const std::vector<T>& values, const Attributes& attributes) {
  std::vector<T> result;
  for (const int64_t axis : attributes.Ints("perm")) result.push_back(values[axis]);
  return result;
}

class TransposeInfo : public OpInfo {
 public:
  std::string_view Summary() const override { return "Reorders the dimensions."; }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const std::vector<int64_t>& permutation = attributes.Ints("perm");
    if (!std::ranges::is_permutation(permutation, Ascending(inputs[0].shape.size()))) {
      throw InputError("{} is not a permutation of the axes of {}", ToString(permutation),
                       ToString(inputs[0]));
    }
    return {{inputs[0].dtype, Permuted(inputs[0].shape, attributes)}};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    signature.inputs = {AddDims(signature, types.inputs[0].shape)};
    signature.outputs = {Permuted(signature.inputs[0], types.attributes)};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const std::vector<int64_t>& permutation = backward.attributes.Ints("perm");
    std::vector<int64_t> inverse(permutation.size());
    for (size_t d = 0; d < permutation.size(); ++d) inverse[permutation[d]] = d;
    return {Transpose(backward.output_gradients[0], inverse)};
  }

  Work WorkOf(const OpTypes& types) const override { return {.bytes = OperandBytes(types)}; }

  std::optional<Movement> Moves(const Call& call) const override {
    const Shape& shape = call.outputs[0].shape;
    const StridedCopy copy{
        .extents = shape,
        .source_strides = Permuted(RowMajorStrides(call.inputs[0].shape), call.attributes),
        .target_strides = RowMajorStrides(shape)};
    return Movement{.parts = {{.copy = copy}}};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({2, 5, 3, 4})}, {{"perm", Shape{0, 2, 1, 3}}}},
            {{Floats({35, 9})}, {{"perm", Shape{1, 0}}}},
            {{Floats({2, 3, 1, 5})}, {{"perm", Shape{2, 3, 0, 1}}}},
            {{Ints({3, 4, 5})}, {{"perm", Shape{1, 2, 0}}}},
            {{Bools({3, 4, 5})}, {{"perm", Shape{2, 1, 0}}}}};
  }

  bool SelectsFromFirstInput() const override { return true; }
};

const bool kRegistered = RegisterOp(ops::kTranspose, std::make_unique<TransposeInfo>());

}  // namespace

Value Transpose(Value x, std::vector<int64_t> permutation) {
  for (int64_t& axis : permutation) axis = NormalizeAxis(axis, x.rank());
  if (permutation == Ascending(x.rank())) return x;
  return x.builder().Apply("Transpose", {x}, {{"perm", std::move(permutation)}});
}

}  // namespace partita
