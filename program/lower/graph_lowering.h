#pragma once

// Programs that run on one device and train nothing.

#include <vector>

#include "graph/graph.h"
#include "program/program.h"

namespace partita {

// Both throw InputError for an operator that would compute elements from an empty operand.

// One operator that is no view, in one segment, with no arena. The buffers are its inputs, then its
// outputs.
Program LowerCall(Call call);

struct GraphProgram {
  struct Result {
    BufferId buffer = kNone;
    TensorType type;
  };

  Program program;
  // Persistent buffers: for each parameter and the random key, in the order of their ids; and for
  // each output, then each update's value.
  std::vector<BufferId> leaves;
  std::vector<Result> results;
};

// A graph without inputs, fused and laid out in an arena as a training step is.
GraphProgram LowerGraph(const Graph& graph);

}  // namespace partita
