#include "planner/search/host_rivals.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "planner/baselines/grid.h"
#include "planner/baselines/grid_search.h"
#include "planner/search/auto_search.h"

namespace partita {
namespace {

// Of what a plan keeps on the host, a smaller share only fills the last gap.
constexpr double kTrifle = 0.1;
// The tables may overprice copies by this much.
constexpr double kMargin = 1.1;

Offload MainKindsOnHost(const Prediction& prediction) {
  double all = 0, state = 0;
  for (const RankPrediction& rank : prediction.ranks) {
    all += rank.host_bytes;
    state += rank.host_state_bytes;
  }
  return {.optimizer = state > kTrifle * all, .activations = all - state > kTrifle * all};
}

// Without `offload`, each grid offloads what pays.
std::optional<Candidate> BestGrid(SearchSpace& space, const std::vector<Outline>& grids,
                                  std::optional<Offload> offload, double seconds) {
  std::optional<Candidate> best;
  for (Outline outline : grids) {
    if (space.OutOfTime()) break;
    outline.may_slice = outline.may_offload = true;
    outline.offload = offload;
    if (std::optional<Candidate> grid = SolveOutline(space, std::move(outline), seconds)) {
      seconds = grid->solved.seconds;
      best = std::move(grid);
    }
  }
  return best;
}

}  // namespace

Outline BaselineOutline(const PlanRequest& request, const StrategyName& name, const Plan& plan) {
  // A grid may leave ranks idle, which GridOf refuses.
  Grid grid = name.kind == StrategyName::Kind::kGrid ? name.grid : GridOf(request, name);
  Outline outline{.microbatches = plan.microbatches,
                  .schedule = plan.schedule,
                  .chunk_stages = plan.chunk_stages,
                  .overlaps_exchange = grid.ep_overlap};
  std::map<size_t, std::vector<MeshOption>> meshes;  // Stages of one size share their tables.
  for (const Stage& stage : plan.devices.stages()) {
    const auto [entry, is_new] = meshes.try_emplace(stage.ranks.size());
    grid.dp = stage.ranks.size() / (grid.tp * grid.sequence_ranks());
    if (is_new) entry->second = GridMeshes(request.step, grid);
    outline.stages.push_back({stage.ranks, entry->second});
  }
  for (int chunk = 0; chunk <= plan.chunks(); ++chunk) {
    const auto first = std::ranges::lower_bound(plan.operators, chunk, {}, &OperatorPlan::chunk);
    outline.bounds.push_back(first - plan.operators.begin());
  }
  return outline;
}

std::vector<Assessment> RivalsOnHost(SearchSpace& space, SearchSpace& grid_space,
                                     const Assessment& leader, const std::vector<Outline>& grids) {
  std::vector<Assessment> rivals;
  if (space.request().options.offload || !leader.fits || leader.prediction.HostBytes() == 0)
    return rivals;
  const double seconds = kMargin * leader.prediction.step_seconds;
  // A plan that offloads just enough is full, and pays for each byte that the tables missed. One
  // that offloads all of a kind has room for them.
  const std::optional<Offload> all = MainKindsOnHost(leader.prediction);
  for (const std::optional<Offload>& offload : {all, std::optional<Offload>()}) {
    if (std::optional<Candidate> grid = BestGrid(grid_space, grids, offload, seconds))
      rivals.push_back(Realize(grid_space, std::move(*grid)));
  }
  if (leader.plan.layouts.size() > 1 || space.OutOfTime()) return rivals;
  std::vector<Candidate> free = SearchOneStage(space, seconds, all);
  if (!free.empty()) rivals.push_back(Realize(space, std::move(free[0])));
  return rivals;
}

}  // namespace partita
