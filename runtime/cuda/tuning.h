#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "graph/shape.h"
#include "runtime/cuda/device.h"

namespace partita::cuda {

// Several ways to compute one thing, which a library ranks the same way on every GPU of one model.
struct Contest {
  std::string problem;  // All that decides the candidates, the library's version included.
  double multiplications = 0;
  int candidates = 0;
  std::vector<TensorType> operands;
  int64_t workspace_bytes = 0;  // Enough for any.
  std::function<void(int candidate, std::span<void* const> operands, void* workspace)> run;
};

// The fastest candidate, as the user's cache folder has it, or else as timed now on scratch memory.
// Ranks may disagree, so it is not for work that another rank repeats. Small problems take the
// first candidate.
int Fastest(Device& device, const Contest& contest);

}  // namespace partita::cuda
