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
  bool fuse = true;   // See fusion/fusion.h.
  bool tf32 = false;  // GPUs may round the factors of float32 products to TF32.
  bool deterministic =
      false;  // Every kernel gives the same bits in every run, on one model of GPU.
};

}  // namespace partita
