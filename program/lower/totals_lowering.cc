#include "program/lower/totals_lowering.h"

#include "cost_model/device_manager.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {

constexpr DType kTotalType = DType::kFloat64;

TotalsLowering::TotalsLowering(ProgramBuilder& builder, double count) : builder_(builder) {
  for (int total = 0; total < kTotalCount; ++total) {
    sums_[total] = {builder.NewBuffer(sizeof(double)), kTotalType};
    builder.Fill(sums_[total], total == kCount ? count : 0);
  }
  builder.program().totals =
      builder.NewPersistent(kTotalCount * sizeof(double), MemoryKind::kOptimizer);
}

void TotalsLowering::Add(StepTotal total, ProgramBuilder::Flat scalar) {
  builder_.FlatKernel(NameOf(ScalarOp::kAdd), {},
                      {sums_[total], {builder_.CastTo(scalar, kTotalType), kTotalType}},
                      {sums_[total]});
}

void TotalsLowering::AddSquares(ProgramBuilder::Flat gradient) {
  builder_.FlatKernel(ops::kAddSquares, {}, {sums_[kSquares], gradient}, {sums_[kSquares]});
}

void TotalsLowering::Reduce(int ranks) {
  const BufferId totals = builder_.program().totals;
  for (int total = 0; total < kTotalCount; ++total) {
    builder_.Copy({{1}, 0, {1}, total, {1}}, kTotalType, sums_[total].buffer, totals);
  }
  if (ranks == 1) return;
  builder_.Wait(builder_.Start(
      {.dtype = kTotalType, .sent = {kTotalCount}, .received = {kTotalCount}, .in_stage = false},
      RankRange(ranks), totals, totals));
}

}  // namespace partita
