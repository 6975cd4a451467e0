#include "api/session/routing.h"

#include <algorithm>
#include <numeric>

#include "ops_info/ops/functions.h"

namespace partita {
namespace {

// The count that the step will find. Each rank reads the labels of its share of the rows.
int64_t CountOfLoss(const Session& session, const Session::Batch& batch) {
  const Job& job = session.job();
  if (job.step.count == kNone) return job.step.slots * (job.batch / job.step.batch);
  const Ranks& ranks = session.ranks();
  const auto first_of = [&](int rank) { return batch.rows.size() * rank / ranks.world().size(); };
  const int own = ranks.world().rank();
  const auto rows = batch.rows.subspan(first_of(own), first_of(own + 1) - first_of(own));
  int64_t count = 0;
  ranks.Together([&] {
    if (rows.empty()) return;
    const Array labels = batch.data.Read(kLabelsName, rows);
    count = labels.size() - std::ranges::count(labels.values<int64_t>(), kIgnoredLabel);
  });
  ranks.everyone().AllReduce(&count, 1, DType::kInt64, Reduction::kSum)->Wait();
  return count;
}

int64_t SumOf(const std::vector<int64_t>& load) { return std::reduce(load.begin(), load.end()); }

}  // namespace

double ImbalanceWeight(const Job& job) {
  if (job.step.routers.empty()) return 0;
  return BalanceLossOf(job) / static_cast<double>(job.batch * std::ssize(job.step.routers));
}

void SeedImbalances(Session& session, const Session::Batch& batch, double seed_gradient) {
  const StepGraph& step = session.job().step;
  const double count = std::max<int64_t>(CountOfLoss(session, batch), 1);
  const double seed = seed_gradient * count * ImbalanceWeight(session.job());
  Executor& executor = session.executor();
  executor.Write(executor.program().balance_seed,
                 Array::FromDoubles({}, {seed}, step.types[step.routers[0].imbalance].dtype));
}

RoutingReport ReadRouting(const Session& session) {
  const StepGraph& step = session.job().step;
  const Executor& executor = session.executor();
  const BufferId buffer = executor.program().router_totals;
  const int64_t count = executor.program().buffers[buffer].bytes / SizeOf(DType::kFloat64);
  const std::vector<double> totals = executor.Read(buffer, DType::kFloat64, {count}).ToDoubles();
  RoutingReport report{.balance_loss = totals[0] * ImbalanceWeight(session.job()),
                       .rounds = static_cast<int>(session.ranks().Largest(executor.most_rounds()))};
  std::vector<double> multiples;
  auto next = totals.begin() + 1;
  for (const RouterTotals& router : step.routers) {
    const int64_t experts = step.tensor(router.load).shape[0];
    const std::vector<int64_t>& load = report.loads.emplace_back(next, next + experts);
    next += experts;
    const double even = static_cast<double>(SumOf(load)) / experts;
    const auto [least, most] = std::ranges::minmax(load);
    // A batch of nothing but padding is even too.
    for (const int64_t tokens : {least, most}) multiples.push_back(even == 0 ? 1 : tokens / even);
  }
  report.fullest_expert = std::ranges::max(multiples);
  report.emptiest_expert = std::ranges::min(multiples);
  return report;
}

void MoveRoutingBiases(const RoutingReport& routing, Session& session) {
  const Job& job = session.job();
  const double rate = job.options.balance_bias;
  for (size_t r = 0; r < routing.loads.size() && rate != 0; ++r) {
    if (job.step.routers[r].bias.empty()) continue;
    const std::vector<int64_t>& load = routing.loads[r];
    const int64_t all = SumOf(load);
    std::vector<double> moves;
    for (const int64_t tokens : load) {
      const int64_t excess = tokens * std::ssize(load) - all;
      moves.push_back(excess > 0 ? -rate : excess < 0 ? rate : 0);
    }
    session.AddToParameter(job.step.routers[r].bias, Array::FromDoubles({std::ssize(load)}, moves));
  }
}

}  // namespace partita
