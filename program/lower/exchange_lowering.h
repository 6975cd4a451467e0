#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "program/lower/reshard_lowering.h"
#include "program/lower/stage_context.h"

namespace partita {

// The operators whose tokens travel to their experts, for one micro-batch on one rank. All ranks of
// a stage must make the same calls.
class ExchangeLowering {
 public:
  // Gives the call of a kind's node under its own strategy, as if no token travelled.
  using NodeCall = std::function<std::shared_ptr<const Call>(const OperatorKind&, NodeId, Layout)>;
  // Gives the sum to which a weight's gradient may be added in this layout, or kNone.
  using SumOfInput = std::function<BufferId(int input, Layout layout)>;

  ExchangeLowering(const StageContext& context, const Site& site, NodeCall node_call);
  ~ExchangeLowering();
  ExchangeLowering(const ExchangeLowering&) = delete;
  ExchangeLowering& operator=(const ExchangeLowering&) = delete;

  bool Covers(OperatorId op) const;

  // Returns the first output. If it runs again, it takes the first run's route.
  BufferId Forward(OperatorId op, const std::vector<BufferId>& inputs);
  // Keeps only the route. The backward pass then sends the tokens again.
  void DropReceived(OperatorId op);
  // The gradient of each input that has one, unless it went into a sum. Those of weights are in
  // their accumulator type.
  std::vector<std::optional<Held>> Backward(OperatorId op, const std::vector<BufferId>& inputs,
                                            BufferId output_gradient, const SumOfInput& sum_of);

 private:
  struct Calls;
  class Layer;

  const StageContext& context_;
  const Site site_;
  const NodeCall node_call_;
  std::map<std::pair<const OperatorKind*, Layout>, std::unique_ptr<const Calls>> calls_;
  std::map<OperatorId, std::unique_ptr<Layer>> layers_;
};

// The plan, but that no router chooses a second time. Fused in another way, it could round its
// scores differently, and choose other experts than those whose gradients are due.
Plan KeepingChoices(const StepGraph& step, Plan plan);

}  // namespace partita
