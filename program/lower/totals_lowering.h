#pragma once

#include <array>
#include <map>

#include "ops_info/ops/optimizer_math.h"
#include "program/lower/program_builder.h"
#include "program/plan/plan.h"

namespace partita {

// The step's sums over all ranks: the loss, its count, the squared gradients and the right answers;
// and any routers' loads and imbalances.
class TotalsLowering {
 public:
  // Emits the steps that begin the sums. `count` is this rank's share of a count known beforehand.
  TotalsLowering(ProgramBuilder& builder, double count);
  // The same for the routers of the rank's stage, which is kNone for an idle rank.
  void BeginRouters(const StepGraph& step, const Plan& plan, int stage);

  bool IsRouterTotal(TensorId tensor) const { return router_sums_.contains(tensor); }
  void AddRouterTotal(TensorId tensor, ProgramBuilder::Flat part);
  void Add(StepTotal total, ProgramBuilder::Flat scalar);
  void AddSquares(ProgramBuilder::Flat gradient);
  // Leaves the sums over `ranks` ranks in Program::totals and Program::router_totals.
  void Reduce(int ranks);

 private:
  ProgramBuilder::Flat NewSum(int64_t count, double start);
  void AddTo(ProgramBuilder::Flat sum, ProgramBuilder::Flat part);

  ProgramBuilder& builder_;
  std::array<ProgramBuilder::Flat, kTotalCount> sums_;
  std::map<TensorId, ProgramBuilder::Flat> router_sums_;
  std::map<int64_t, BufferId> router_sums_by_place_;  // In Program::router_totals.
};

}  // namespace partita
