#include <numeric>
#include <string>

#include "ops_info/op_info.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// Hands out the factors of one shape, outermost first.
class FactorCursor {
 public:
  explicit FactorCursor(const Shape& shape) : rest_(shape), dims_(shape.size()) { SkipSpent(); }

  bool done() const { return dim_ == rest_.size(); }
  // What is left of the present dimension.
  int64_t rest() const { return rest_[dim_]; }
  // The product of the factors so far.
  int64_t taken() const { return taken_; }
  const Signature::Operand& dims() const { return dims_; }

  void Take(int factor, int64_t size) {
    dims_[dim_].push_back(factor);
    rest_[dim_] /= size;
    taken_ *= size;
    SkipSpent();
  }

 private:
  void SkipSpent() {
    while (!done() && rest() == 1) ++dim_;
  }

  Shape rest_;
  Signature::Operand dims_;
  size_t dim_ = 0;
  int64_t taken_ = 1;
};

class ReshapeInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "The same elements in the same order, in another shape.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 1);
    const Shape& shape = attributes.Ints("shape");
    ExpectValidShape(shape);
    if (NumElements(shape) != NumElements(inputs[0].shape)) {
      throw InputError("{} and {} differ in their number of elements", ToString(inputs[0].shape),
                       ToString(shape));
    }
    return {{inputs[0].dtype, shape}};
  }

  // The two shapes' common refinement. Where they have none, as within [3,4] -> [2,6], each side
  // has whole factors of its own until both reach the end of a dimension together.
  Signature Factors(const OpTypes& types) const override {
    Signature signature;
    if (NumElements(types.inputs[0].shape) == 0) {
      signature.inputs = {AddWholeDims(signature, types.inputs[0].shape, "in")};
      signature.outputs = {AddWholeDims(signature, types.outputs[0].shape, "out")};
      return signature;
    }
    const auto add = [&](int64_t size, FactorKind kind) {
      return signature.Add("f" + std::to_string(signature.factors.size()), size, kind);
    };
    FactorCursor in(types.inputs[0].shape);
    FactorCursor out(types.outputs[0].shape);
    while (!in.done() || !out.done()) {
      const int64_t common = in.taken() == out.taken() ? std::gcd(in.rest(), out.rest()) : 1;
      if (common > 1) {
        const int factor = add(common, FactorKind::kSplittable);
        in.Take(factor, common);
        out.Take(factor, common);
      } else {
        FactorCursor& behind = in.taken() <= out.taken() ? in : out;
        behind.Take(add(behind.rest(), FactorKind::kWhole), behind.rest());
      }
    }
    signature.inputs = {in.dims()};
    signature.outputs = {out.dims()};
    return signature;
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    return {Reshape(backward.output_gradients[0], backward.inputs[0].shape())};
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({7, 16})}, {{"shape", Shape{112}}}},
            {{Floats({2, 5, 12})}, {{"shape", Shape{10, 1, 3, 4}}}},
            {{Floats({6, 4})}, {{"shape", Shape{4, 6}}}},
            {{Ints({3, 2, 5})}, {{"shape", Shape{2, 3, 5}}}},
            {{Bools({1, 1})}, {{"shape", Shape{}}}}};
  }

  bool IsView() const override { return true; }
  bool SelectsFromFirstInput() const override { return true; }
};

const bool kRegistered = RegisterOp("Reshape", std::make_unique<ReshapeInfo>());

}  // namespace

Value Reshape(Value x, Shape shape) {
  if (shape == x.shape()) return x;
  return x.builder().Apply("Reshape", {x}, {{"shape", std::move(shape)}});
}

}  // namespace partita
