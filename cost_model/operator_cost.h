#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ops_info/step/operator_kind.h"
#include "ops_info/step/strategy.h"

namespace partita {

class Resharder;
struct Cluster;

// What an operator and its gradient do under one strategy, on the member with the largest shards.
// What it takes to reshard between operators is not part of this.
struct OperatorCost {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  std::vector<std::optional<Layout>> input_gradients;

  double forward_seconds = 0;
  double backward_seconds = 0;
  double weight_seconds = 0;         // The part of the backward time that only parameters need.
  double inner_traffic_seconds = 0;  // Between the nodes of the gradient.
};

// The time of one of a kind's nodes, on operands of these local types.
using NodePrice = std::function<double(NodeId, const OpTypes&)>;

// Without a `price`, each node is a kernel of its own.
OperatorCost CostOf(const OperatorKind& kind, Layout strategy, Resharder& resharder,
                    const NodePrice& price = nullptr);

// A strategy's costs when the operator stands alone: its partial outputs and gradients are reduced.
struct StrategyCost {
  MeshStrategy strategy;
  Cuts cuts;
  double compute_seconds = 0;
  double operand_bytes = 0;  // Of one rank's inputs and outputs.
  double traffic_seconds = 0;
  double traffic_bytes = 0;  // Sent by one rank.
};

// Every strategy of an operator on these ranks, the cheapest first.
std::vector<StrategyCost> ListStrategyCosts(const OperatorKind& kind, const Cluster& cluster,
                                            const std::vector<int>& ranks, int64_t rows);

}  // namespace partita
