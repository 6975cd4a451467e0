#pragma once

#include <cstdint>
#include <set>

#include "graph/graph.h"

namespace partita {

enum class OptimizerKind : uint8_t { kSgd, kSgdWithMomentum, kAdamW };

// The tensors that it keeps for each parameter.
constexpr int MomentsOf(OptimizerKind kind) { return static_cast<int>(kind); }

// What shapes a program besides its graph and its plan.
struct LoweringOptions {
  OptimizerKind optimizer = OptimizerKind::kAdamW;
  std::set<TensorId> undecayed;
  // Stores every computed tensor and every gradient, and not only the graph's outputs.
  bool store_everything = false;
};

}  // namespace partita
