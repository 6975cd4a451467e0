#pragma once

// Which of a model's layers multiply in FP8. It depends on the graph alone, and never on the plan
// or the device.

#include <string>
#include <vector>

#include "graph/graph.h"

namespace partita {

// Gives the products that are to run in FP8 their attributes (ops_info/fp8/description.h).
void MarkFp8Layers(Graph& graph);

struct Fp8Layers {
  int in_fp8 = 0;
  // The other layers, by the reason why they stay wide, such as "2 routers".
  std::vector<std::string> wide;
  bool has_experts = false;
};

Fp8Layers CountFp8Layers(const Graph& graph);

}  // namespace partita
