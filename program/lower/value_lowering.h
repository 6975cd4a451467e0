#pragma once

#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "program/lower/exchange_lowering.h"
#include "program/lower/parameter_lowering.h"
#include "program/lower/reshard_lowering.h"
#include "program/lower/stage_context.h"

namespace partita {

// The copies of a tensor that a rank holds. Others are made from the first.
using Copies = std::vector<Held>;

// The values of one micro-batch on one rank. It emits what it takes to have one in a layout:
// loading, gathering, resharding or computing it again.
class ValueLowering {
 public:
  ValueLowering(const StageContext& context, ReshardLowering& reshard,
                ParameterLowering& parameters);

  ExchangeLowering& exchanges() { return exchanges_; }

  Held Obtain(TensorId tensor, Layout layout);
  Held Obtain(const FactoredType& type, Copies& copies, Layout layout);
  // In the layout in which the stage shares it, or else in which it was made, reduced.
  Held ObtainShared(TensorId tensor);
  void Set(TensorId tensor, Held value) { values_[tensor] = {value}; }

  // In the layouts that the operator's strategy asks for.
  std::vector<BufferId> ObtainInputs(OperatorId op);
  // Emits an operator's forward pass.
  void Compute(OperatorId op);
  // Emits one node of a kind, under its own strategy.
  std::vector<Held> EmitNode(const OperatorKind& kind, NodeId n, Layout strategy,
                             std::vector<BufferId> inputs);

  // After a chunk's forward pass: forgets what its recomputed operators are not to keep.
  void DropRecomputed(const std::vector<OperatorId>& chunk);

  // Announces the operators that will read their parameters, in order, so that sharded ones are
  // gathered ahead of their use. A gathered copy serves one block, and is dropped with it.
  void ExpectParameters(const std::vector<TensorUse::Operand>& reads);
  void EnterBlock(int block);
  void EndPass();

 private:
  using Gathering = std::pair<TensorId, int>;  // A parameter, for a block.

  Held Gathered(TensorId parameter);
  void StartGather(Gathering gathering);
  void Prefetch();
  std::shared_ptr<const Call> CallOf(const OperatorKind& kind, NodeId n, Layout strategy);
  bool SomeRankSkips(const OperatorKind& kind, NodeId n, Layout strategy, const Call& call);

  const StageContext& context_;
  ProgramBuilder& builder_;
  ReshardLowering& reshard_;
  ParameterLowering& parameters_;
  ExchangeLowering exchanges_;
  std::unordered_map<TensorId, Copies> values_;
  std::map<std::tuple<const OperatorKind*, NodeId, Layout>, std::shared_ptr<const Call>> calls_;
  std::unordered_map<const Call*, bool> skipped_somewhere_;

  int block_ = kNone;
  std::vector<TensorId> gathered_;
  std::deque<Gathering> expected_;
  std::set<Gathering> started_;
  std::map<Gathering, ReshardLowering::Pending> gathers_;
};

}  // namespace partita
