#include "program/passes/fusion/pointwise.h"

#include <algorithm>

namespace partita::fusion {
namespace {

using enum ScalarOp;
using Kind = Formula::Instruction::Kind;

bool IsStorable(const TensorType& type) {
  return type.dtype == DType::kBool || AccumulatorOf(type.dtype) == DType::kFloat32;
}

// With no instructions yet.
Pointwise Over(const Shape& shape, std::span<const TensorType> inputs) {
  Pointwise step{NumElements(shape)};
  step.formula.inputs = inputs.size();
  for (const TensorType& type : inputs) {
    step.operands.push_back({type.dtype, RepeatsOf(type.shape, shape), NumElements(type.shape)});
  }
  return step;
}

// Nothing unless the shard is evenly spaced runs of the whole tensor.
std::optional<Formula::Dropout> MaskOf(const Call& call) {
  const Shard flat{{call.input_shards[0].Spans()}};
  StridedCopy runs = Simplify(CopyOut(flat));
  int64_t run = 1;
  if (runs.source_strides.back() == 1) {
    run = runs.extents.back();
    runs.extents.pop_back();
  }
  if (runs.extents.size() > 1) return std::nullopt;
  return Formula::Dropout{call.attributes.Float("rate"),
                          call.attributes.Int("stream"),
                          runs.source_offset,
                          run,
                          runs.extents.empty() ? 0 : runs.source_strides[0],
                          flat.BatchStride(0)};
}

// The values of the outputs of an operator that has no summed ones, or none.
std::vector<int> ComposeElementwise(const Call& call, Formula& f) {
  if (const std::optional<ScalarOp> op = ScalarOpNamed(call.op)) {
    return {f.Apply(*op, f.inputs == 1 ? std::vector{0} : std::vector{0, 1})};
  }
  if (call.op == "AddInto") return {f.Apply(kAdd, {0, 1})};
  if (call.op == "Where") return {f.Add({Kind::kWhere, {0, 1, 2}})};
  if (call.op == "Cast") {
    const bool to_bool = call.outputs[0].dtype == DType::kBool;
    return {to_bool ? f.Apply(kNot, {f.Apply(kNot, {0})}) : f.Add({Kind::kCopy, {0}})};
  }
  if (call.op == "Dropout") {
    f.dropout = MaskOf(call);
    if (f.dropout) return {f.Add({Kind::kDropout, {0}})};
  }
  if (call.op == "BatchNorm") {  // (x, scale, bias, mean, variance)
    const int epsilon =
        f.Add({.kind = Kind::kConstant, .constant = call.attributes.Float("epsilon")});
    const int gain = f.Apply(kMul, {1, f.Apply(kRsqrt, {f.Apply(kAdd, {4, epsilon})})});
    return {f.Apply(kAdd, {f.Apply(kMul, {f.Apply(kSub, {0, 3}), gain}), 2})};
  }
  if (call.op == "BatchNormGrad") {  // (dy, x, mean, a, b, c)
    const int centred = f.Apply(kAdd, {f.Apply(kMul, {f.Apply(kSub, {1, 2}), 4}), 5});
    return {f.Apply(kAdd, {f.Apply(kMul, {0, 3}), centred})};
  }
  return {};
}

// The same for an operator whose outputs are sums of columns.
std::vector<int> ComposeSums(const Call& call, Formula& f) {
  const int first = f.Add({Kind::kCopy, {0}});
  if (call.op == "ReduceSum") return {first};
  return {first, f.Apply(kMul, {0, f.Apply(kSub, {1, 2})})};  // (dy, x, mean)
}

}  // namespace

Shape RepeatsOf(const Shape& operand, const Shape& shape) {
  Shape repeats;
  int64_t stride = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t extent = shape[shape.size() - back];
    const bool repeated = back > operand.size() || operand[operand.size() - back] == 1;
    if (extent > 1 && repeated != (repeats.size() % 2 == 1)) repeats.push_back(stride);
    stride *= extent;
  }
  return repeats;
}

std::optional<Pointwise> AsPointwise(const Call& call) {
  const auto inputs = std::span(call.inputs).first(call.op == "Dropout" ? 1 : call.inputs.size());
  if (!std::ranges::all_of(inputs, IsStorable) || !std::ranges::all_of(call.outputs, IsStorable))
    return std::nullopt;
  const bool sums = call.op == "ReduceSum" || call.op == "BatchNormSums";
  const Shape& shape = sums ? inputs[0].shape : call.outputs[0].shape;
  Pointwise step = Over(shape, inputs);
  step.has_tuned_kernel = !ScalarOpNamed(call.op) && call.op != "Where" && call.op != "Dropout";
  if (call.op == "Fused") {
    step.formula = FormulaOf(call.attributes);
    return step;
  }
  if (sums) {
    const Shape repeats = RepeatsOf(call.outputs[0].shape, shape);
    if (repeats.size() != 1 || repeats[0] == 1) return std::nullopt;
    step.summed_columns = repeats[0];
  }
  const std::vector<int> values =
      sums ? ComposeSums(call, step.formula) : ComposeElementwise(call, step.formula);
  if (values.empty()) return std::nullopt;
  for (size_t i = 0; i < values.size(); ++i) {
    step.formula.results.push_back({values[i], call.outputs[i].dtype, sums});
  }
  return step;
}

std::optional<Pointwise> AsPointwise(const CopyStep& step) {
  const StridedCopy& copy = step.copy;
  if (std::ranges::count(copy.source_strides, 0) == 0) return std::nullopt;
  TensorType source{step.dtype, copy.extents};
  for (size_t d = 0; d < source.shape.size(); ++d) {
    if (copy.source_strides[d] == 0) source.shape[d] = 1;
  }
  if (!IsStorable(source) || copy.source_offset != 0 || copy.target_offset != 0 ||
      copy.source_strides != BroadcastStrides(source.shape, copy.extents) ||
      copy.target_strides != RowMajorStrides(copy.extents)) {
    return std::nullopt;
  }
  Pointwise pointwise = Over(copy.extents, {&source, 1});
  pointwise.formula.results = {{pointwise.formula.Add({Kind::kCopy, {0}}), step.dtype}};
  pointwise.has_tuned_kernel = true;
  return pointwise;
}

}  // namespace partita::fusion
