// Tensor cores want rows of a multiple of 16 bytes, which a vocabulary of 50,257 does not give. The
// head's weight is copied into one with more classes, all zero, and the logits stay wide from the
// product that makes them to the products that take their gradient.

#include <algorithm>
#include <map>
#include <set>

#include "graph/arithmetic.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/equation.h"
#include "ops_info/ops/scalar_functions.h"
#include "program/passes/fusion/passes.h"
#include "program/passes/fusion/pointwise.h"

namespace partita::fusion {
namespace {

constexpr int64_t kAlignedClasses = 8;
constexpr int64_t kPaddedClasses = 64;  // Whole tiles are a little faster still.
constexpr int64_t kFewestClasses = 128;

// For each input and then the output of a step, the axis that has the classes, or kNone.
using Axes = std::vector<int>;

Axes AxesOfProduct(const Call& product, int operand) {
  const Equation equation = ParseEquation(product.attributes.String("equation"));
  const std::vector<std::string> terms = {equation.inputs[0], equation.inputs[1], equation.output};
  Axes axes;
  for (const std::string& term : terms) {
    const size_t axis = term.find(terms[operand].back());
    axes.push_back(axis == std::string::npos ? kNone : static_cast<int>(axis));
  }
  return axes;
}

class Padder {
 public:
  Padder(Dataflow& flow, StepId loss)
      : flow_(flow),
        loss_(loss),
        type_(flow.CallAt(loss)->inputs[0]),
        classes_(type_.shape.back()),
        padded_(RoundUp(classes_, kPaddedClasses)) {}

  void Run() {
    const BufferId logits = flow_[loss_].reads[0];
    const BufferId gradient = flow_[loss_].writes[0];
    if (!IsHalf(type_.dtype) || classes_ < kFewestClasses || classes_ % kAlignedClasses == 0 ||
        !AddMakers(logits) || !AddTakers(gradient)) {
      return;
    }
    wide_.insert(gradient);
    for (const BufferId buffer : wide_) flow_.Resize(buffer, Widened(flow_.BytesOf(buffer)));
    for (const auto& [s, axes] : steps_) Widen(s, axes);
    OpTypes types = *flow_.CallAt(loss_);
    types.inputs[0].shape.back() = types.outputs[0].shape.back() = padded_;
    flow_.Replace(loss_, std::make_shared<const Call>(WholeCall(ops::kFusedCrossEntropy, types)),
                  flow_[loss_].reads, flow_[loss_].writes);
  }

 private:
  int64_t Widened(int64_t size) const { return size / classes_ * padded_; }
  bool EndsInClasses(const TensorType& type) const {
    return !type.shape.empty() && type.shape.back() == classes_;
  }
  static int LastAxis(const TensorType& type) { return std::ssize(type.shape) - 1; }

  // A product, perhaps with a bias.
  bool AddMakers(BufferId logits) {
    const StepId s = flow_.WriterOf(logits);
    const Call* call = flow_.CallAt(s);
    if (call == nullptr || flow_.OnlyReaderOf(logits) == kNone || !EndsInClasses(call->outputs[0]))
      return false;
    wide_.insert(logits);
    if (call->op == NameOf(ScalarOp::kAdd)) {
      const auto& inputs = call->inputs;
      const int whole = CountOf(inputs[0]) == CountOf(type_) ? 0 : 1;
      if (RepeatsOf(inputs[1 - whole].shape, call->outputs[0].shape) != Shape{classes_})
        return false;
      steps_[s] = {LastAxis(inputs[0]), LastAxis(inputs[1]), LastAxis(call->outputs[0])};
      return CountOf(inputs[whole]) == CountOf(type_) && AddMakers(flow_[s].reads[whole]);
    }
    if (call->op != ops::kMatMul) return false;
    const Axes& axes = steps_[s] = AxesOfProduct(*call, 2);
    // With few rows, the weight's copy would cost more than it saves.
    return (axes[0] == kNone || CountOf(call->inputs[0]) <= CountOf(type_)) &&
           (axes[1] == kNone || CountOf(call->inputs[1]) <= CountOf(type_));
  }

  // Products, and the sum that is the bias's gradient.
  bool AddTakers(BufferId gradient) {
    if (flow_.IsExposed(gradient)) return false;
    return std::ranges::all_of(flow_.Readers(gradient), [&](StepId s) {
      const Call* call = flow_.CallAt(s);
      const int operand = flow_[s].reads[0] == gradient ? 0 : 1;
      if (call == nullptr || !EndsInClasses(call->inputs[operand])) return false;
      if (call->op == ops::kMatMul) return steps_.emplace(s, AxesOfProduct(*call, operand)).second;
      steps_[s] = {LastAxis(call->inputs[0]), LastAxis(call->outputs[0])};
      return call->op == ops::kReduceSum && EndsInClasses(call->outputs[0]);
    });
  }

  void Widen(StepId s, const Axes& axes) {
    const Call& call = *flow_.CallAt(s);
    OpTypes types = call;
    Step step = flow_[s];
    for (size_t i = 0; i < step.reads.size(); ++i) {
      if (axes[i] == kNone) continue;
      types.inputs[i].shape[axes[i]] = padded_;
      step.reads[i] = PaddedInput(s, step.reads[i], call.inputs[i], types.inputs[i].shape);
    }
    const TensorType& narrow = call.outputs[0];
    const BufferId result = step.writes[0];
    Shape& shape = types.outputs[0].shape;
    if (axes.back() != kNone) shape[axes.back()] = padded_;
    step.action = KernelStep{std::make_shared<const Call>(WholeCall(call.op, types))};
    if (axes.back() == kNone || wide_.contains(result)) return flow_.Replace(s, std::move(step));

    const int64_t bytes = NumElements(shape) * SizeOf(narrow.dtype);
    // If the classes are outermost, the padding comes last, and readers never get to it.
    if (NumElements(std::span(shape).first(axes.back())) == 1) {
      flow_.Resize(result, bytes);
      return flow_.Replace(s, std::move(step));
    }
    const BufferId wide = step.writes[0] = flow_.NewBuffer(bytes);
    flow_.InsertBefore(s, std::move(step));
    const StridedCopy cut{narrow.shape, 0, RowMajorStrides(shape), 0,
                          RowMajorStrides(narrow.shape)};
    flow_.Replace(s, {CopyStep{Simplify(cut), narrow.dtype}, {wide}, {result}});
  }

  BufferId PaddedInput(StepId s, BufferId input, const TensorType& type, const Shape& shape) {
    if (wide_.contains(input)) return input;
    const auto known = copies_.find({input, shape});
    if (known != copies_.end()) return known->second;
    const BufferId copy = flow_.NewBuffer(NumElements(shape) * SizeOf(type.dtype));
    if (flow_.IsSettled(input, s)) copies_[{input, shape}] = copy;
    const int32_t op = flow_[s].op;
    flow_.InsertBefore(s, {FillStep{0, type.dtype, NumElements(shape)}, {}, {copy}, op});
    const StridedCopy spread{type.shape, 0, RowMajorStrides(type.shape), 0, RowMajorStrides(shape)};
    flow_.InsertBefore(s, {CopyStep{Simplify(spread), type.dtype}, {input}, {copy}, op});
    return copy;
  }

  Dataflow& flow_;
  const StepId loss_;
  const TensorType type_;
  const int64_t classes_;
  const int64_t padded_;
  std::map<StepId, Axes> steps_;
  std::set<BufferId> wide_;
  std::map<std::pair<BufferId, Shape>, BufferId> copies_;
};

}  // namespace

void PadLogits(Dataflow& flow) {
  for (StepId s = 0; s < flow.size(); ++s) {
    if (flow.CallAt(s, ops::kFusedCrossEntropy) != nullptr) Padder(flow, s).Run();
  }
  if (flow.has_insertions()) flow.Reindex();
}

}  // namespace partita::fusion
