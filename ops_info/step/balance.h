#pragma once

// What a step does at each router that a model has marked with RoutedBy.

#include <string>
#include <string_view>
#include <vector>

#include "ops_info/step/step_graph.h"

namespace partita {

// An input of training graphs whose rows may hold padding: bool [rows, tokens], false for that.
inline constexpr std::string_view kRealTokensName = "loss/real_tokens";

bool HasRouters(const Graph& model);
// The parameters' names.
std::vector<std::string> RoutingBiases(const Graph& model);

// Takes the marks out. In training, it puts each router's totals in their place, so that they are
// computed in the router's own block and on its stage. A row's imbalance, with E experts and over
// its real tokens, is E times the sum over the experts of (choices for each token) x (mean share).
LossGraph AddBalancing(LossGraph loss, const StepOptions& options);

// The names of the operators that only the balancing loss needs begin with this.
std::string ImbalanceScope(const RouterTotals& router);

// The tensors at which the gradient starts: the summed loss, and then any imbalances.
std::vector<TensorId> LossTerms(const LossGraph& loss);

}  // namespace partita
