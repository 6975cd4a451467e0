#include "program/microbatch_lowering.h"

#include <map>
#include <ranges>

#include "program/gradient_lowering.h"
#include "program/transfer_lowering.h"
#include "program/value_lowering.h"

namespace partita {
namespace {

class MicrobatchLowering {
 public:
  MicrobatchLowering(const StageContext& context, Variant variant, int variant_index,
                     ReshardLowering& reshard, ParameterLowering& parameters,
                     TotalsLowering& totals)
      : context_(context),
        step_(context.step),
        plan_(context.plan),
        builder_(context.builder),
        variant_(variant_index),
        reshard_(reshard),
        parameters_(parameters),
        totals_(totals),
        values_(context, reshard, parameters),
        gradients_(context, reshard, values_, parameters, variant.is_last),
        crossings_(FindCrossings(step_, plan_)) {}

  void Run() {
    std::map<int, std::vector<OperatorId>> chunks;
    for (OperatorId op = 0; op < std::ssize(plan_.operators); ++op) {
      if (plan_.StageOf(op) == context_.stage_index)
        chunks[plan_.operators[op].chunk].push_back(op);
    }
    for (const auto& [chunk, ops] : chunks) Forward(chunk, ops);
    if (!step_.training) return;
    for (const auto& [chunk, ops] : chunks | std::views::reverse) Backward(chunk, ops);
  }

 private:
  Transfer TransferOf(const Crossing& crossing, bool backward) const {
    const auto end = [&](int chunk) {
      const int stage = plan_.chunk_stages[chunk];
      return Transfer::End{plan_.devices.stages()[stage],
                           SharedLayout(step_, plan_, stage, crossing.tensor).WithoutPartial()};
    };
    const int from = backward ? crossing.to_chunk : crossing.from_chunk;
    const int to = backward ? crossing.from_chunk : crossing.to_chunk;
    return {step_.types[crossing.tensor], reshard_.site().rows, end(from), end(to),
            1 + int64_t{from} * plan_.chunks() + to};
  }

  bool Passes(const Crossing& crossing, bool backward) const {
    return !backward || crossing.returns_gradient;
  }

  // Emits the segment that posts a pass's receives, and begins the pass with their waits.
  void Receive(int chunk, bool backward) {
    builder_.StartSegment(backward ? Phase::kExpectBackward : Phase::kExpectForward, chunk,
                          variant_);
    std::vector<std::pair<const Crossing*, Arrival>> arrivals;
    for (const Crossing& crossing : crossings_) {
      if ((backward ? crossing.from_chunk : crossing.to_chunk) == chunk &&
          Passes(crossing, backward)) {
        arrivals.emplace_back(&crossing,
                              Arrival(builder_, TransferOf(crossing, backward), context_.member));
      }
    }
    builder_.StartSegment(backward ? Phase::kBackward : Phase::kForward, chunk, variant_);
    for (const auto& [crossing, arrival] : arrivals) {
      const Held value{arrival.Finish(builder_), TransferOf(*crossing, backward).to.layout};
      backward ? gradients_.Contribute(crossing->tensor, value)
               : values_.Set(crossing->tensor, value);
    }
  }

  std::vector<int> Send(int chunk, bool backward) {
    std::vector<int> requests;
    for (const Crossing& crossing : crossings_) {
      if ((backward ? crossing.to_chunk : crossing.from_chunk) != chunk ||
          !Passes(crossing, backward))
        continue;
      const Transfer transfer = TransferOf(crossing, backward);
      const Held value = backward ? gradients_.Take(crossing.tensor, transfer.from.layout)
                                  : values_.ObtainShared(crossing.tensor);
      const std::vector<int> sends = EmitSends(builder_, transfer, context_.member, value.buffer);
      requests.insert(requests.end(), sends.begin(), sends.end());
    }
    return requests;
  }

  void Release(Phase phase, int chunk, const std::vector<int>& sends) {
    builder_.StartSegment(phase, chunk, variant_);
    for (const int request : sends) builder_.Wait(request);
  }

  void Store(TensorId t) {
    const Held value = values_.ObtainShared(step_.root[t]);
    builder_.Expose(value.buffer);
    if (!reshard_.IsFirstReplica(value.layout)) return;
    builder_.Store(
        {t, false, step_.types[t].dtype, ShardOf(step_.types[t], value.layout, reshard_.site())},
        value.buffer);
  }

  // Passes on the outputs that the step reports or stores.
  void Report(OperatorId id) {
    const Operator& op = step_.operators[id];
    const auto made_here = [&](TensorId t) {
      return t != kNone && step_.uses[step_.root[t]].producer.op == id;
    };
    for (const auto& [total, t] :
         {std::pair{kLossSum, step_.loss_sum}, {kCount, step_.count}, {kCorrect, step_.correct}}) {
      if (!made_here(t)) continue;
      // A partial sum can stay one, as the totals are added over all ranks anyway.
      const Layout layout =
          step_.KindOf(id).factors().OutputLayout(plan_.operators[id].strategy, 0);
      const Held value = values_.Obtain(step_.root[t], layout);
      builder_.Expose(value.buffer);
      if (reshard_.IsFirstReplica(layout)) totals_.Add(total, {value.buffer, step_.types[t].dtype});
    }
    for (const TensorId t : step_.graph.outputs | std::views::take(step_.model_outputs)) {
      if (made_here(t)) Store(t);
    }
    for (const TensorId t : op.outputs) {
      if (context_.options.store_everything) Store(t);
    }
  }

  // These come last, since other operators may read the old values.
  void UpdateStates(int chunk) {
    for (const auto& [parameter, value] : step_.graph.updates) {
      const TensorId t = step_.root[value];
      if (plan_.operators[step_.uses[t].producer.op].chunk != chunk) continue;
      const Held storage = parameters_.Storage(parameter);
      const Held whole = values_.Obtain(t, Layout());
      const Held part = reshard_.Run(step_.types[parameter], whole, storage.layout);
      builder_.CopyAll({part.buffer, step_.types[parameter].dtype}, storage.buffer);
    }
  }

  void Forward(int chunk, const std::vector<OperatorId>& ops) {
    Receive(chunk, /*backward=*/false);
    std::vector<TensorUse::Operand> reads;
    for (const OperatorId op : ops) {
      for (int i = 0; i < std::ssize(step_.operators[op].inputs); ++i) reads.push_back({op, i});
    }
    values_.ExpectParameters(reads);
    for (const OperatorId op : ops) {
      builder_.SetOperator(op);
      values_.EnterBlock(step_.operators[op].block);
      values_.Compute(op);
      Report(op);
    }
    values_.EndPass();
    UpdateStates(chunk);
    const std::vector<int> sends = Send(chunk, /*backward=*/false);
    values_.DropRecomputed(ops);
    Release(Phase::kReleaseForward, chunk, sends);
  }

  void Backward(int chunk, const std::vector<OperatorId>& ops) {
    Receive(chunk, /*backward=*/true);
    const TensorId loss = step_.root[step_.loss_sum];
    if (plan_.operators[step_.uses[loss].producer.op].chunk == chunk) {
      gradients_.Contribute(loss, {builder_.program().seed});
    }
    gradients_.Emit(ops, /*put_off=*/plan_.schedule == ScheduleKind::kZeroBubble);
    parameters_.EndSegment();
    const std::vector<int> sends = Send(chunk, /*backward=*/true);
    builder_.StartSegment(Phase::kWeightGradient, chunk, variant_);
    gradients_.EmitPutOff();
    parameters_.EndSegment();
    Release(Phase::kReleaseBackward, chunk, sends);
  }

  const StageContext& context_;
  const StepGraph& step_;
  const Plan& plan_;
  ProgramBuilder& builder_;
  const int variant_;
  ReshardLowering& reshard_;
  ParameterLowering& parameters_;
  TotalsLowering& totals_;
  ValueLowering values_;
  GradientLowering gradients_;
  const std::vector<Crossing> crossings_;
};

}  // namespace

void LowerMicrobatch(const StageContext& context, Variant variant, int variant_index,
                     ReshardLowering& reshard, ParameterLowering& parameters,
                     TotalsLowering& totals) {
  MicrobatchLowering(context, variant, variant_index, reshard, parameters, totals).Run();
}

}  // namespace partita
