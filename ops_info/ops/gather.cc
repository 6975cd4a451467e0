// Gather(data, indices){axis} and GatherGrad(dy, indices){axis, extent}. A rank may hold a range of
// the data's rows, as of a vocabulary: other ranks supply the rest, so its result is partial.

#include <utility>

#include "ops_info/op_info.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/checks.h"
#include "ops_info/ops/dims.h"
#include "ops_info/ops/functions.h"
#include "ops_info/ops/loops.h"
#include "ops_info/ops/sample_inputs.h"

namespace partita {
namespace {

// `outer` with its element `axis` replaced by all of `inner`.
template <typename T>
std::vector<T> Spliced(std::vector<T> outer, int axis, const std::vector<T>& inner) {
  outer.insert(outer.erase(outer.begin() + axis), inner.begin(), inner.end());
  return outer;
}

Signature GatherSignature(const TensorType& data, const Shape& indices, int axis) {
  Signature signature;
  signature.inputs = {AddDims(signature, data.shape, axis), AddDims(signature, indices, -1, "i")};
  signature.outputs = {Spliced(signature.inputs[0], axis, signature.inputs[1])};
  // Booleans cannot be summed.
  if (data.dtype != DType::kBool) signature.factors[axis].kind = FactorKind::kContiguous;
  return signature;
}

// Calls visit(offset in the data, offset in the result) for each element picked from `data`.
template <typename Visitor>
void ForEachPicked(const Shard& data, int axis, const Array& indices, const Visitor& visit) {
  const AroundAxis local(data.LocalShape(), axis);
  const int64_t extent = data.GlobalShape()[axis];
  const int64_t begin = data.Begin(axis);
  int64_t result = 0;
  for (int64_t outer = 0; outer < local.outer; ++outer) {
    for (int64_t index : indices.values<int64_t>()) {
      if (index < 0) index += extent;
      if (index >= begin && index < begin + local.extent) {
        const int64_t row = (outer * local.extent + index - begin) * local.inner;
        for (int64_t i = 0; i < local.inner; ++i) visit(row + i, result + i);
      }
      result += local.inner;
    }
  }
}

class GatherInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Picks slices along one axis by index, as an embedding does.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    ExpectDType(inputs[1], DType::kInt64, "the index tensor");
    const Shape shape =
        Spliced(inputs[0].shape, CheckedAxis(attributes, inputs[0]), inputs[1].shape);
    ExpectValidShape(shape);
    return {{inputs[0].dtype, shape}};
  }

  Signature Factors(const OpTypes& types) const override {
    return GatherSignature(types.inputs[0], types.inputs[1].shape, types.attributes.Int("axis"));
  }

  std::vector<Value> Gradient(const Backward& backward) const override {
    const int axis = backward.attributes.Int("axis");
    const Value dy = backward.output_gradients[0];
    return {dy.builder().Apply("GatherGrad", {dy, backward.inputs[1]},
                               {{"axis", axis}, {"extent", backward.inputs[0].dim(axis)}}),
            Value()};
  }

  // It reads only the rows that it picks.
  Work WorkOf(const OpTypes& types) const override {
    return {.bytes = OperandBytes(
                {.inputs = {types.outputs[0], types.inputs[1]}, .outputs = types.outputs})};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    VisitWide(inputs[0], [&]<typename T>(T) {
      const auto data = inputs[0].values<T>();
      const auto y = outputs[0].values<T>();
      ForEachPicked(call.input_shards[0], call.attributes.Int("axis"), inputs[1],
                    [&](int64_t from, int64_t to) { y[to] = data[from]; });
    });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({11, 5}), Ints({3, 4}, 0, 10)}, {{"axis", 0}}},
            {{Floats({2, 5, 3}), Ints({9}, -7, 7)}, {{"axis", 1}}},
            {{Floats({3, 4}), Ints({}, -4, 3)}, {{"axis", 1}}},
            {{Ints({7}), Ints({2, 5}, -7, 6)}, {{"axis", 0}}},
            {{Bools({3, 5}), Ints({4}, -5, 4)}, {{"axis", 1}}}};
  }

  bool Differentiable(int input) const override { return input == 0; }
  bool SelectsFromFirstInput() const override { return true; }
  std::optional<int64_t> IndexLimit(const OpTypes& types, int input) const override {
    if (input != 1) return std::nullopt;
    return types.inputs[0].shape[types.attributes.Int("axis")];
  }
};

class GatherGradInfo : public OpInfo {
 public:
  std::string_view Summary() const override {
    return "Gather's gradient: adds each slice of dy where it was picked.";
  }

  std::vector<TensorType> Infer(const Attributes& attributes,
                                const std::vector<TensorType>& inputs) const override {
    ExpectCount(inputs, 2);
    const TensorType& dy = inputs[0];
    const Shape& indices = inputs[1].shape;
    ExpectFloat(dy, "dy");
    ExpectDType(inputs[1], DType::kInt64, "the index tensor");
    const int64_t axis = attributes.Int("axis");
    if (axis < 0 || axis > std::ssize(dy.shape) - std::ssize(indices)) {
      throw InputError("{} does not hold {} at axis {}", ToString(dy), ToString(indices), axis);
    }
    Shape data(dy.shape.begin(), dy.shape.begin() + axis);
    data.push_back(attributes.Int("extent"));
    data.insert(data.end(), dy.shape.begin() + axis + indices.size(), dy.shape.end());
    ExpectValidShape(data);
    ExpectType(dy, {dy.dtype, Spliced(data, axis, indices)}, "dy");
    return {{dy.dtype, data}};
  }

  Signature Factors(const OpTypes& types) const override {
    Signature signature =
        GatherSignature(types.outputs[0], types.inputs[1].shape, types.attributes.Int("axis"));
    std::swap(signature.inputs[0], signature.outputs[0]);
    return signature;
  }

  // After the zeroes, each slice of dy reads and writes one of the output.
  Work WorkOf(const OpTypes& types) const override {
    const double count = NumElements(types.inputs[0].shape);
    return {count, OperandBytes(types) + 2 * count * SizeOf(types.inputs[0].dtype)};
  }

  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override {
    const auto dy = inputs[0].values<double>();
    const auto data = outputs[0].values<double>();
    ForEachPicked(call.output_shards[0], call.attributes.Int("axis"), inputs[1],
                  [&](int64_t to, int64_t from) { data[to] += dy[from]; });
  }

  std::vector<Sample> Samples() const override {
    return {{{Floats({3, 4, 5}), Ints({3, 4}, 0, 10)}, {{"axis", 0}, {"extent", 11}}},
            {{Floats({2, 9, 3}), Ints({9}, -7, 7)}, {{"axis", 1}, {"extent", 5}}},
            {{Floats({40, 19}), Ints({40}, 0, 2)}, {{"axis", 0}, {"extent", 4}}},
            {{Floats({3}), Ints({}, -4, 3)}, {{"axis", 1}, {"extent", 4}}}};
  }

  std::optional<int64_t> IndexLimit(const OpTypes& types, int input) const override {
    if (input != 1) return std::nullopt;
    return types.attributes.Int("extent");
  }
};

const bool kGatherRegistered = RegisterOp("Gather", std::make_unique<GatherInfo>());
const bool kGatherGradRegistered = RegisterOp(ops::kGatherGrad, std::make_unique<GatherGradInfo>());

}  // namespace

Value Gather(Value data, Value indices, int axis) {
  return data.builder().Apply("Gather", {data, indices},
                              {{"axis", NormalizeAxis(axis, data.rank())}});
}

}  // namespace partita
