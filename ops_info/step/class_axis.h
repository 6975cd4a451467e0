#pragma once

#include <optional>

#include "ops_info/step/logits.h"

namespace partita {

struct Normalized {
  TensorId logits = kNone;
  int axis = 0;
};

// What the node is a Softmax of, in one operator or in parts.
std::optional<Normalized> LogitsBehind(const Graph& graph, const Node& node);

// The axis of the first output, of rank 2 or more, along which its classes lie.
int ChooseClassAxis(const Graph& model, const ClassHints& hints, bool has_probabilities);

}  // namespace partita
