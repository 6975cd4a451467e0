// How gradients pass into slices of the sequence, and out of them.

#include "ops_info/op_names.h"
#include "program/lower/gradient_lowering.h"

namespace partita {

// The whole sum of all parts but those in the slices of one slicing. Nothing if there are none.
std::optional<Held> GradientLowering::JoinSums(TensorId t, int but_slicing) {
  const SumKey whole{t, Slice()};
  std::vector<int> slicings;
  for (auto sum = sums_.upper_bound(whole); sum != sums_.end() && sum->first.first == t; ++sum) {
    const Slice slice = sum->first.second;
    if (slice.index == 0 && slice.slicing != but_slicing) slicings.push_back(slice.slicing);
  }
  for (const int slicing : slicings) {
    const Held part = slicer_.Join(context_.step.types[t], slicing, [&] { return FinishSum(t); });
    if (slicings.size() == 1 && !sums_.contains(whole)) return part;
    Contribute(t, part);
  }
  if (!sums_.contains(whole)) return std::nullopt;
  return FinishSum(t);
}

Held GradientLowering::FinishSumOfSlice(TensorId t) {
  const FactoredType& type = context_.step.types[t];
  const Slice slice = slicer_.slice();
  if (slice.index == 0) {
    std::optional<Held> others;
    slicer_.In({}, [&] { others = JoinSums(t, slice.slicing); });
    if (others) being_cut_[t] = reshard_.Run(type, *others, slicer_.Fitting(type, others->layout));
  }
  if (const auto others = being_cut_.find(t); others != being_cut_.end()) {
    const Held part = slicer_.Cut(type, others->second);
    if (!sums_.contains(KeyOf(t))) return part;
    Contribute(t, part);
  }
  return FinishSum(t);
}

// An input without a sequence, such as a weight, has a part of its gradient from each slice. They
// add up wide and in place, if possible straight in the sum over micro-batches.
void GradientLowering::AddOverSlices(OperatorId op, int input, Held part) {
  const StepGraph& step = context_.step;
  const TensorId t = step.operators[op].inputs[input];
  const ProgramBuilder::Flat added{part.buffer, step.types[t].dtype};
  const DType wide = AccumulatorOf(added.dtype);
  const BufferId of_step = step.IsParameter(t) ? parameters_.SumIn(t, part.layout) : kNone;
  BufferId& sum = over_slices_.try_emplace({op, input}, of_step).first->second;
  if (sum == kNone) {
    sum = builder_.NewBuffer(builder_.BytesOf(part.buffer) / SizeOf(added.dtype) * SizeOf(wide));
    builder_.Cast(added, {sum, wide});
  } else {
    builder_.FlatKernel(ops::kAddInto, {}, {{sum, wide}, added}, {{sum, wide}});
  }
  if (slicer_.IsLast() && sum != of_step) ContributeWide(t, {sum, part.layout});
}

}  // namespace partita
