#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ops_info/step/operator_kind.h"
#include "ops_info/step/strategy.h"

namespace partita {

class Resharder;
struct Cluster;

// What comes on top of an operator's kernels where its tokens travel to their experts.
struct ExchangeCost {
  // Of the all-to-alls in each pass, out and back.
  double forward_seconds = 0;
  double backward_seconds = 0;
  double covered_seconds = 0;  // Of the latter, what the operator's weight gradients run beside.
  double sent_bytes = 0;       // By one rank, in both passes.
  // Kernels and traffic that make the saved bytes again, where no gradient needs the result.
  double redo_seconds = 0;
  // For each micro-batch: the route, the received tokens, and what the experts keep of them. It
  // takes the place of the private output.
  double saved_bytes = 0;
  double buffer_bytes = 0;  // The most that its temporary buffers hold at once.
};

// What an operator and its gradient do under one strategy, on the member with the largest shards.
// What it takes to reshard between operators is not part of this.
struct OperatorCost {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  std::vector<std::optional<Layout>> input_gradients;

  double forward_seconds = 0;
  double backward_seconds = 0;
  double weight_seconds = 0;         // The part of the backward time that only parameters need.
  double inner_traffic_seconds = 0;  // Between the nodes of the gradient, or inside one.
  // Of attention over a split sequence: what its forward pass waits for, and what one rank sends in
  // both passes.
  double forward_traffic_seconds = 0;
  double inner_sent_bytes = 0;
  ExchangeCost exchange;
};

// The time of one of a kind's nodes, on operands of these local types.
using NodePrice = std::function<double(NodeId, const OpTypes&)>;

// Without a `price`, or if tokens travel, each node is a kernel of its own. `capacity` is that of
// the exchange.
OperatorCost CostOf(const OperatorKind& kind, Layout strategy, Resharder& resharder,
                    const NodePrice& price = nullptr, double capacity = kMostCapacity);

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
