#include "program/lower/totals_lowering.h"

#include "cost_model/device_manager.h"
#include "ops_info/op_names.h"
#include "ops_info/ops/scalar_functions.h"

namespace partita {

constexpr DType kTotalType = DType::kFloat64;

TotalsLowering::TotalsLowering(ProgramBuilder& builder, double count) : builder_(builder) {
  for (int total = 0; total < kTotalCount; ++total)
    sums_[total] = NewSum(1, total == kCount ? count : 0);
  builder.program().totals =
      builder.NewPersistent(kTotalCount * sizeof(double), MemoryKind::kOptimizer);
}

ProgramBuilder::Flat TotalsLowering::NewSum(int64_t count, double start) {
  const ProgramBuilder::Flat sum{builder_.NewBuffer(count * SizeOf(kTotalType)), kTotalType};
  builder_.Fill(sum, start);
  return sum;
}

void TotalsLowering::BeginRouters(const StepGraph& step, const Plan& plan, int stage) {
  if (step.routers.empty()) return;
  const auto begin = [&](TensorId total, int64_t place) {
    const TensorId t = step.root[total];
    if (plan.StageOf(step.uses[t].producer.op) != stage) return;
    const auto [entry, is_new] = router_sums_by_place_.try_emplace(place);
    if (is_new) entry->second = NewSum(NumElements(step.tensor(t).shape), 0).buffer;
    router_sums_[t] = {entry->second, kTotalType};
  };
  int64_t count = 1;
  for (const RouterTotals& router : step.routers) {
    if (router.imbalance != kNone) begin(router.imbalance, 0);
    begin(router.load, count);
    count += step.tensor(router.load).shape[0];
  }
  Program& program = builder_.program();
  program.router_totals =
      builder_.NewPersistent(count * SizeOf(kTotalType), MemoryKind::kOptimizer);
  if (const TensorId imbalance = step.routers[0].imbalance; imbalance != kNone) {
    program.balance_seed =
        builder_.NewPersistent(SizeOf(step.types[imbalance].dtype), MemoryKind::kOptimizer);
  }
}

void TotalsLowering::AddTo(ProgramBuilder::Flat sum, ProgramBuilder::Flat part) {
  builder_.FlatKernel(NameOf(ScalarOp::kAdd), {},
                      {sum, {builder_.CastTo(part, kTotalType), kTotalType}}, {sum});
}

void TotalsLowering::AddRouterTotal(TensorId tensor, ProgramBuilder::Flat part) {
  AddTo(router_sums_.at(tensor), part);
}

void TotalsLowering::Add(StepTotal total, ProgramBuilder::Flat scalar) {
  AddTo(sums_[total], scalar);
}

void TotalsLowering::AddSquares(ProgramBuilder::Flat gradient) {
  builder_.FlatKernel(ops::kAddSquares, {}, {sums_[kSquares], gradient}, {sums_[kSquares]});
}

void TotalsLowering::Reduce(int ranks) {
  const auto count_of = [&](BufferId b) { return builder_.BytesOf(b) / SizeOf(kTotalType); };
  const auto place = [&](BufferId sum, BufferId all, int64_t first) {
    builder_.Copy({{count_of(sum)}, 0, {1}, first, {1}}, kTotalType, sum, all);
  };
  const auto reduce = [&](BufferId all) {
    if (ranks == 1) return;
    const std::vector<int64_t> count = {count_of(all)};
    builder_.Wait(
        builder_.Start({.dtype = kTotalType, .sent = count, .received = count, .in_stage = false},
                       RankRange(ranks), all, all));
  };
  const BufferId totals = builder_.program().totals;
  for (int total = 0; total < kTotalCount; ++total) place(sums_[total].buffer, totals, total);
  reduce(totals);

  const BufferId routers = builder_.program().router_totals;
  if (routers == kNone) return;
  builder_.Fill({routers, kTotalType}, 0);
  for (const auto& [first, sum] : router_sums_by_place_) place(sum, routers, first);
  reduce(routers);
}

}  // namespace partita
