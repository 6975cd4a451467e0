#include "ops_info/step/loss.h"

#include <utility>

#include "ops_info/ops/functions.h"
#include "ops_info/step/own_loss.h"

namespace partita {
namespace {

struct Totals {
  Value loss_sum;
  Value count;
  Value correct;
  int64_t slots = 1;
};

Value SumOfAll(Value x) { return ReduceSum(x, Ascending(x.rank())); }

Value CountOfTrue(Value flags) { return SumOfAll(Cast(flags, DType::kInt64)); }

Value AddLabels(GraphBuilder& builder, DType dtype, const Shape& shape) {
  for (const TensorId t : builder.graph().TensorsOfKind(TensorKind::kInput)) {
    if (builder.graph().tensors[t].name == kLabelsName) {
      throw InputError(
          "the model has an input named '{}', so it computes its own loss: "
          "pass `loss=model`",
          kLabelsName);
    }
  }
  return builder.Input(std::string(kLabelsName), dtype, shape);
}

// Broadcasts to `shape`.
Value RealRows(GraphBuilder& builder, const Shape& shape) {
  Shape column(shape.size(), 1);
  column[0] = shape[0];
  return Reshape(builder.Input(std::string(kRealRowsName), DType::kBool, {shape[0]}), column);
}

Totals CrossEntropyTotals(Value logits, double smoothing, bool training) {
  if (logits.rank() < 2) {
    throw InputError(
        "cross-entropy needs a first output of [rows, ..., classes], but it is {}: "
        "pass `loss=mse` or `loss=model`",
        ToString(logits.shape()));
  }
  Shape shape = logits.shape();
  shape.pop_back();
  Value labels = AddLabels(logits.builder(), DType::kInt64, shape);
  const Value ignored = ScalarLike(labels, kIgnoredLabel);
  if (!training) labels = Where(RealRows(logits.builder(), shape), labels, ignored);
  Totals totals{.loss_sum = SumOfAll(CrossEntropy(logits, labels, smoothing)),
                .count = CountOfTrue(Unary("Not", Binary("Equal", labels, ignored))),
                .slots = NumElements(shape)};
  if (!training) {
    totals.correct =
        CountOfTrue(Binary("Equal", Reshape(TopIndices(logits, -1, 1), shape), labels));
  }
  return totals;
}

Totals MseTotals(Value output, bool training) {
  const Shape shape = output.shape();
  output = Cast(output, AccumulatorOf(output.dtype()));
  const Value error = output - AddLabels(output.builder(), output.dtype(), shape);
  if (training) return {.loss_sum = SumOfAll(error * error), .slots = NumElements(shape)};
  const Value real = RealRows(output.builder(), shape);
  return {.loss_sum = SumOfAll(Where(real, error * error, ScalarLike(error, 0))),
          .count = CountOfTrue(Expand(real, shape)),
          .slots = NumElements(shape)};
}

Totals ModelTotals(Value output, bool training) {
  if (NumElements(output.shape()) != 1) {
    throw InputError("`loss=model` needs a first output of one element, but it is {}",
                     ToString(output.shape()));
  }
  const DType wide = AccumulatorOf(output.dtype());
  // The product is an operator of the loss's own, which no other reads.
  const auto total = [&](Value value) { return Cast(value, wide) * 1.0; };
  // Evaluation adds up many batches, and their counts differ.
  const std::optional<Fraction> fraction = training ? std::nullopt : AsFraction(output);
  if (!fraction) return {.loss_sum = total(output)};
  return {.loss_sum = total(fraction->sum), .count = total(fraction->count)};
}

Totals AddTotals(Value output, const LossOptions& options, bool training) {
  if (!IsFloat(output.dtype())) {
    throw InputError("the loss needs a first output of floats, but it is {}",
                     ToString(output.tensor().type()));
  }
  const GraphBuilder::Scope scope(output.builder(), "loss");
  if (options.kind == LossKind::kModel) return ModelTotals(output, training);
  const Graph& graph = output.builder().graph();
  const Shape rows = graph.tensors[graph.TensorsOfKind(TensorKind::kInput)[0]].shape;
  if (output.rank() == 0 || output.dim(0) != rows[0]) {
    throw InputError(
        "the first output, {}, does not have the batch's {} rows first: if it is "
        "the loss, pass `loss=model`",
        ToString(output.shape()), rows[0]);
  }
  return options.kind == LossKind::kMse
             ? MseTotals(output, training)
             : CrossEntropyTotals(output, options.label_smoothing, training);
}

}  // namespace

LossGraph AddLoss(Graph model, const LossOptions& options, bool training, bool keep_outputs) {
  if (model.outputs.empty() || model.TensorsOfKind(TensorKind::kInput).empty()) {
    throw InputError("a model needs at least one input and one output");
  }
  GraphBuilder builder(std::move(model));
  const Totals totals = AddTotals(builder.ValueOf(builder.graph().outputs[0]), options, training);
  if (!keep_outputs) builder.graph().outputs.clear();

  LossGraph result{.model_outputs = static_cast<int>(builder.graph().outputs.size()),
                   .slots = totals.slots};
  for (const Value& total : {totals.loss_sum, totals.count, totals.correct}) {
    if (total) builder.Output(total);
  }
  result.graph = Pruned(builder.graph());
  auto next = result.graph.outputs.begin() + result.model_outputs;
  result.loss_sum = *next++;
  if (totals.count) result.count = *next++;
  if (totals.correct) result.correct = *next;
  return result;
}

}  // namespace partita
