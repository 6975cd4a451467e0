// With w a row's weight in the summed loss, the gradient of log(sum_exp) - target reaches
// CrossEntropyGrad as w / sum_exp and -w. Where w can be had in the forward pass, so can all of it.

#include <algorithm>
#include <set>

#include "ops_info/op_names.h"
#include "ops_info/ops/scalar_functions.h"
#include "program/passes/fusion/passes.h"

namespace partita::fusion {
namespace {

// The weights come from the seed and the labels in a few steps. More would move a network.
constexpr size_t kMostHoisted = 32;

// Adds the steps that must move before `sums` for `b` to be ready there. False if some cannot.
bool Hoist(const Dataflow& flow, BufferId b, StepId sums, StepId gradient,
           std::set<StepId>& hoisted) {
  if (flow.IsSettled(b, sums)) return true;
  const StepId s = flow.WriterOf(b);
  if (s == kNone || s == sums || hoisted.size() >= kMostHoisted) return false;
  const auto& action = flow[s].action;
  const bool is_local = flow.CallAt(s) != nullptr || std::holds_alternative<CopyStep>(action) ||
                        std::holds_alternative<LoadStep>(action);
  if (!is_local || !(flow.InOneSegment(s, sums) || flow.InOneSegment(s, gradient))) return false;
  return !hoisted.insert(s).second || std::ranges::all_of(flow[s].reads, [&](BufferId operand) {
    return Hoist(flow, operand, sums, gradient, hoisted);
  });
}

bool TryFusing(Dataflow& flow, StepId gradient) {
  const Call& call = *flow.CallAt(gradient);
  const TensorType& type = call.inputs[0];
  if (type.dtype == DType::kFloat64 || type.shape.back() != call.attributes.Int("classes"))
    return false;
  const std::vector<BufferId> reads = flow[gradient].reads;
  const BufferId logits = reads[0], labels = reads[1], shift = reads[2];
  const StepId largest = flow.WriterOf(shift);
  const StepId quotient = flow.WriterOf(reads[3]);
  const StepId negation = flow.WriterOf(reads[4]);
  if (!flow.CallAt(largest, ops::kReduceMax) || !flow.CallAt(quotient, ScalarOp::kDiv) ||
      !flow.CallAt(negation, ScalarOp::kNeg) || flow.OnlyReaderOf(reads[3]) != gradient ||
      flow.OnlyReaderOf(reads[4]) != gradient) {
    return false;
  }
  const BufferId weights = flow[negation].reads[0];
  const BufferId sum_exp = flow[quotient].reads[1];
  const StepId sums = flow.WriterOf(sum_exp);
  if (!flow.CallAt(sums, ops::kCrossEntropySums) || flow[sums].writes[0] != sum_exp ||
      flow[sums].reads != std::vector{logits, labels, shift} ||
      flow[quotient].reads[0] != weights || flow[largest].reads[0] != logits ||
      flow.IsExposed(shift) || flow.Readers(shift).size() != 2) {
    return false;
  }
  // A later reader would keep the logits beside their gradient.
  if (flow.IsUsed(logits, sums, gradient) || flow.Readers(logits).back() != gradient) return false;
  std::set<StepId> hoisted;
  if (!Hoist(flow, weights, sums, gradient, hoisted)) return false;

  for (const StepId s : hoisted) flow.InsertBefore(sums, flow.Remove(s));
  const TensorType& row = call.inputs[2];
  const auto fused = std::make_shared<const Call>(WholeCall(
      ops::kFusedCrossEntropy, {call.attributes, {type, call.inputs[1], row}, {type, row, row}}));
  const std::vector<BufferId> writes = {flow[gradient].writes[0], sum_exp, flow[sums].writes[1]};
  for (const StepId s : {largest, quotient, negation, gradient}) flow.Remove(s);
  flow.Replace(sums, fused, {logits, labels, weights}, writes);
  flow.Reindex();
  return true;
}

}  // namespace

void FuseCrossEntropy(Dataflow& flow) {
  for (StepId s = 0; s < flow.size(); ++s) {
    // Success numbers the steps anew, so the search starts over.
    if (flow.CallAt(s, ops::kCrossEntropyGrad) != nullptr && TryFusing(flow, s)) s = 0;
  }
}

}  // namespace partita::fusion
