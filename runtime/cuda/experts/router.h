#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

// Data of `lines` x `extent` floats, fewer than 2^31, and `choices` indices and updates a line.
struct ChosenElements {
  // Every element looks through all of its line's indices, which beats sorting only a few.
  static constexpr int kMostChoices = 64;

  int64_t lines = 0;
  int extent = 1;
  int choices = 1;
};

// ScatterElements with the reduction "add", as in the gradient of a router's gates.
void LaunchAddToChosen(const Operands& operands, const ChosenElements& shape);

// The results are lines of `experts` counts, and the terms are one line's ids.
void LaunchExpertLoad(const Operands& operands, const ReductionGrid& grid, int64_t experts);

}  // namespace partita::cuda
