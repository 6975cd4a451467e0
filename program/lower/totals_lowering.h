#pragma once

#include <array>

#include "ops_info/ops/optimizer_math.h"
#include "program/lower/program_builder.h"

namespace partita {

// The step's sums over all ranks: the loss, its count, the squared gradients and the right answers.
class TotalsLowering {
 public:
  // Emits the steps that begin the sums. `count` is this rank's share of a count known beforehand.
  TotalsLowering(ProgramBuilder& builder, double count);

  void Add(StepTotal total, ProgramBuilder::Flat scalar);
  void AddSquares(ProgramBuilder::Flat gradient);
  // Leaves the sums over `ranks` ranks in Program::totals.
  void Reduce(int ranks);

 private:
  ProgramBuilder& builder_;
  std::array<ProgramBuilder::Flat, kTotalCount> sums_;
};

}  // namespace partita
