#include "ops_info/step/optimizers/update_builder.h"

#include <limits>
#include <utility>

#include "ops_info/ops/functions.h"

namespace partita {
namespace {

Value Element(Value vector, int index) { return Reshape(Slice(vector, 0, index, 1), {}); }

Value IsBelow(Value x, double limit) { return Binary("Less", x, ScalarLike(x, limit)); }

Value IsFinite(Value x) {
  return IsBelow(Unary("Abs", x), std::numeric_limits<double>::infinity());
}

}  // namespace

UpdateBuilder::UpdateBuilder(const TensorType& weight, DType precision, const ParameterGroup& group)
    : precision_(precision),
      group_(group),
      updated_{builder_.Parameter("weight", weight.shape, /*trainable=*/false, weight.dtype)},
      raw_gradient_(builder_.Input("gradient", weight.dtype, weight.shape)),
      settings_(builder_.Input("settings", DType::kFloat64, {kSettingCount})),
      totals_(builder_.Input("totals", DType::kFloat64, {kTotalCount})) {}

Value UpdateBuilder::State(std::string name) {
  return updated_.emplace_back(
      builder_.Parameter(std::move(name), weight().shape(), /*trainable=*/false, weight().dtype()));
}

// ClippedGradientFactor and IsSoundStep, written with operators.
void UpdateBuilder::FindStepScalars() {
  if (is_sound_) return;
  const GraphBuilder::Scope scope(builder_, "step");
  const Value one = builder_.Scalar(1, DType::kFloat64);
  const Value count = Binary("Max", Element(totals_, kCount), one);
  const Value to_mean = Element(settings_, kGradientUnit) / count;
  const Value squares = Element(totals_, kSquares);
  const Value norm = Binary("Pow", squares, ScalarLike(one, 0.5)) * to_mean;
  const Value limit = Element(settings_, kClipNorm);
  const Value share = Binary("Min", limit / (norm + 1e-6), one);
  const Value clips = Binary("Less", ScalarLike(one, 0), limit);
  gradient_factor_ = Cast(to_mean * Where(clips, share, one), weight().dtype());
  const Value has_loss = IsFinite(Element(totals_, kLossSum));
  is_sound_ = Binary("And", has_loss, IsFinite(norm));
}

Value UpdateBuilder::Gradient() {
  FindStepScalars();
  return raw_gradient_ * gradient_factor_;
}

Value UpdateBuilder::Setting(OptimizerSetting setting) {
  if (setting == kWeightDecay && !group_.decays) return ScalarLike(weight(), 0);
  return Cast(Element(settings_, setting), weight().dtype());
}

Value UpdateBuilder::Whole(Value x) {
  const Value marked = builder_.Apply("Identity", {x});
  marked_whole_.push_back(marked.id());
  return marked;
}

void UpdateBuilder::Assign(Value old, Value next) {
  FindStepScalars();
  builder_.Update(old, Where(is_sound_, next, old));
}

void UpdateBuilder::RunKernel(std::string_view op, Attributes attributes) {
  runs_kernel_ = true;
  const Shape shape = weight().shape();
  const Shape flat = {NumElements(shape)};
  std::vector<Value> inputs;
  for (const Value& old : updated_) inputs.push_back(Reshape(old, flat));
  inputs.insert(inputs.end(), {Reshape(raw_gradient_, flat), settings_, totals_});
  attributes.Set("decay", int64_t{group_.decays});
  const std::vector<Value> outputs = builder_.ApplyMany(op, inputs, std::move(attributes));
  for (size_t i = 0; i < updated_.size(); ++i)
    builder_.Update(updated_[i], Reshape(outputs[i], shape));
}

UpdateGraph UpdateBuilder::Finish() && {
  return {std::move(builder_).Finish(), raw_gradient_.id(), settings_.id(), totals_.id(),
          std::move(marked_whole_),     runs_kernel_,       stack_rank_};
}

}  // namespace partita
