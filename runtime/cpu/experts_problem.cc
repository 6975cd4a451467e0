#include "runtime/cpu/experts_problem.h"

#include <algorithm>
#include <numeric>

#include "graph/error.h"

namespace partita::cpu {
namespace {

// In multiply-adds.
constexpr int64_t kLeastWorkOfWorker = 1 << 18;
constexpr int64_t kTasksOfWorker = 4;

int64_t WorkersFor(const ExpertsDescription& sizes, int threads) {
  const double work =
      1.0 * (sizes.most_rows() + sizes.held) * sizes.projections * sizes.inner * sizes.width;
  return std::clamp<double>(work / kLeastWorkOfWorker, 1, threads);
}

}  // namespace

ExpertsProblem::ExpertsProblem(const Call& call, int threads)
    : ExpertsDescription(call),
      place_(ExpertsPlaceOf(call)),
      parallel_(threads, WorkersFor(*this, threads), kLeastWorkOfWorker),
      starts_(shared_.Add<int64_t>(held + 2)),
      choices_(shared_.Add<int64_t>(most_rows())) {}

RowsByExpert ExpertsProblem::Sort(const void* ids, void* workspace) const {
  const auto for_rows = [&](const auto& visit) {
    for (int64_t choice = 0, count = tokens() * choices; choice < count; ++choice) {
      const int64_t id = static_cast<const int64_t*>(ids)[choice];
      if (id >= place_.first_expert && id < place_.first_expert + held)
        visit(choice, id - place_.first_expert);
    }
  };
  // Each expert's cursor lies one place on, and so ends as the next one's start.
  int64_t* const starts = starts_.In(workspace);
  std::fill_n(starts, held + 2, 0);
  for_rows([&](int64_t, int64_t expert) { ++starts[expert + 2]; });
  std::partial_sum(starts, starts + held + 2, starts);
  PARTITA_CHECK(starts[held + 1] <= most_rows());
  int64_t* const sorted = choices_.In(workspace);
  for_rows([&](int64_t choice, int64_t expert) { sorted[starts[expert + 1]++] = choice; });
  return {starts, sorted, starts[held]};
}

int64_t ExpertsProblem::TasksWanted(const RowsByExpert& rows, int64_t expert) const {
  if (workers() == 1 || rows.CountOf(expert) == 0) return 1;
  return CeilDiv(rows.CountOf(expert) * kTasksOfWorker * workers(), rows.total);
}

}  // namespace partita::cpu
