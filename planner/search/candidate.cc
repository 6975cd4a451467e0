#include "planner/search/candidate.h"

#include <algorithm>
#include <set>
#include <utility>

#include "cost_model/host_link.h"
#include "graph/arithmetic.h"
#include "program/lower/lowering.h"
#include "program/plan/slices.h"

namespace partita {
namespace {

constexpr int kMostTightenings = 4;
constexpr int kMostLoosenings = 3;
constexpr double kLeastSpareShare = 0.01;
// Slices are for temporaries of more than this share of the limit.
constexpr double kLargeTemporaries = 0.1;
constexpr int kSlicesInStep = 4;
// A slice of so many tokens costs about 1%.
constexpr int64_t kFewestTokensInSlice = 4096;
constexpr int64_t kMostSearchedMicrobatches = 1 << 13;

// Lets the tables give a stage so many bytes more than it took.
void LimitStage(SearchSpace& space, int stage, double more, Candidate& candidate) {
  const double limit = PipelineSolver(space, candidate.outline).LoadOf(stage).memory_limit;
  candidate.outline.headroom[stage] += limit - candidate.solved.bytes[stage] - more;
}

// Where a stage overflows, the tables must leave so many times that much more of it free.
void Tighten(SearchSpace& space, const Assessment& assessment, int times, Candidate& candidate) {
  Outline& outline = candidate.outline;
  for (int s = 0; s < std::ssize(outline.stages); ++s) {
    const StageLoad load = PipelineSolver(space, outline).LoadOf(s);
    if (const double over = Overflow(space.request(), assessment, s); over > 0)
      LimitStage(space, s, -times * over, candidate);
    if (const double over = HostOverflow(space.request(), assessment, s); over > 0)
      outline.host_headroom[s] +=
          load.host.memory_limit - candidate.solved.host_bytes[s] + times * over;
  }
}

// Raises the count of `slices` for each stage that overflows with large temporaries. False if that
// changes none.
bool SliceFiner(const PlanRequest& request, const Assessment& assessment,
                std::vector<int>& slices) {
  bool has_changed = false;
  for (int s = 0; s < std::ssize(slices); ++s) {
    const RankPrediction& rank = assessment.prediction.ranks[s];
    const double over = Overflow(request, assessment, s);
    const double temporaries = rank.memory[static_cast<int>(MemoryKind::kTemporary)];
    if (over <= 0 || temporaries < kLargeTemporaries * (rank.peak_bytes - over)) continue;
    const int finer =
        std::min<int64_t>(TokensOnRank(request.step, assessment.plan, s) / kFewestTokensInSlice,
                          std::min(kSlicesInStep * slices[s], kMostSearchedSlices));
    has_changed |= finer > slices[s];
    slices[s] = std::max(slices[s], finer);
  }
  return has_changed;
}

void CopyStage(const Plan& from, int stage, Plan& to) {
  to.layouts[stage] = from.layouts[stage];
  for (OperatorId op = 0; op < std::ssize(to.operators); ++op) {
    if (to.StageOf(op) == stage) to.operators[op] = from.operators[op];
  }
}

// The stages that recompute or offload of their own accord, and yet have room to spare.
std::set<int> LooseStages(const PlanRequest& request, const Assessment& assessment) {
  const Plan& plan = assessment.plan;
  std::set<int> loose;
  for (OperatorId op = 0; op < std::ssize(plan.operators); ++op) {
    if (plan.operators[op].recompute != Recompute::kNone &&
        request.options.recompute == RecomputePolicy::kAuto)
      loose.insert(plan.StageOf(op));
  }
  for (int s = 0; s < std::ssize(plan.layouts) && !request.options.offload; ++s) {
    if (assessment.prediction.ranks[s].host_bytes > 0) loose.insert(s);
  }
  std::erase_if(loose, [&](int stage) {
    return -Overflow(request, assessment, stage) <
           kLeastSpareShare * assessment.prediction.ranks[stage].peak_bytes;
  });
  return loose;
}

// The tables only estimate memory, so a stage may save more than it must. Each such stage is
// solved again with that room, and with half as much if it then overflows.
void UseSpareMemory(SearchSpace& space, Candidate candidate, const std::vector<int>& slices,
                    Assessment& best) {
  const PlanRequest& request = space.request();
  std::vector<double> strides(candidate.outline.stages.size(), 1);
  Assessment current = best;
  for (int round = 0; round < kMostLoosenings; ++round) {
    const std::set<int> loose = LooseStages(request, current);
    for (const int s : loose)
      LimitStage(space, s, -strides[s] * Overflow(request, current, s), candidate);
    const std::optional<Candidate> again =
        loose.empty() ? std::nullopt : SolveOutline(space, OnItsMeshes(candidate), kInfeasible);
    if (!again) break;
    Plan plan = current.plan;
    std::set<int> changed;
    for (const int s : loose) {
      if (again->solved.bytes[s] <= candidate.solved.bytes[s]) continue;
      CopyStage(again->solved.plan, s, plan);
      if (slices[s] > 1) SliceBlocks(request.step, s, slices[s], plan);
      changed.insert(s);
    }
    if (changed.empty()) break;
    Assessment looser = Assess(request, std::move(plan));
    for (const int s : changed) {
      if (Overflow(request, looser, s) > 0 || HostOverflow(request, looser, s) > 0) {
        strides[s] /= 2;
        continue;
      }
      // A stage's memory does not depend on what the others hold.
      CopyStage(looser.plan, s, current.plan);
      current.prediction.ranks[s] = looser.prediction.ranks[s];
      current.fits = false;  // Until it is assessed as a whole.
      candidate.solved.bytes[s] = again->solved.bytes[s];
    }
    if (looser.fits) current = std::move(looser);
  }
  if (!current.fits) current = Assess(request, std::move(current.plan));
  if (current.fits && current.prediction.step_seconds < best.prediction.step_seconds)
    best = std::move(current);
}

}  // namespace

double Overflow(const PlanRequest& request, const Assessment& assessment, int stage) {
  const Device device = request.cluster.WeakestOf(assessment.plan.devices.stages()[stage].ranks);
  return assessment.prediction.ranks[stage].peak_bytes - request.MemoryLimit(device);
}

double HostOverflow(const PlanRequest& request, const Assessment& assessment, int stage) {
  const RankPrediction& rank = assessment.prediction.ranks[stage];
  if (request.LimitExceedsDevices()) return -kInfeasible;
  const Device device = request.cluster.WeakestOf(assessment.plan.devices.stages()[stage].ranks);
  return rank.host_bytes - HostRoom(device, rank.peak_bytes);
}

StandIns StandInsOf(const PlanRequest& request, const Plan& plan) {
  std::vector<int> ranks;
  Cluster cluster = request.cluster;
  cluster.other_devices.clear();
  for (const Stage& stage : plan.devices.stages()) {
    ranks.push_back(stage.ranks[0]);
    cluster.other_devices.push_back({stage.ranks[0], 1, request.cluster.WeakestOf(stage.ranks)});
  }
  return {Lower(request.step, plan, request.cluster, request.lowering, ranks), std::move(cluster)};
}

Assessment Assess(const PlanRequest& request, Plan plan) {
  const SearchOptions& options = request.options;
  if (options.offload && options.strategy.kind != StrategyName::Kind::kRandom)
    OffloadAll(request.step, *options.offload, plan);
  const auto [programs, cluster] = StandInsOf(request, plan);
  Assessment assessment{std::move(plan), Simulate(programs, cluster), true};
  for (int stage = 0; stage < std::ssize(programs); ++stage)
    assessment.fits &=
        Overflow(request, assessment, stage) <= 0 && HostOverflow(request, assessment, stage) <= 0;
  return assessment;
}

std::optional<Candidate> SolveOutline(SearchSpace& space, Outline outline, double threshold,
                                      PipelineSolver::Otherwise otherwise) {
  std::optional<PipelineSolver::Solved> solved =
      PipelineSolver(space, outline).Solve(outline.bounds, threshold, otherwise);
  if (!solved) return std::nullopt;
  return Candidate{std::move(outline), std::move(*solved)};
}

Outline OnItsMeshes(const Candidate& candidate) {
  Outline outline = candidate.outline;
  for (size_t s = 0; s < outline.stages.size(); ++s) {
    std::erase_if(outline.stages[s].meshes, [&](const MeshOption& option) {
      return option.mesh != candidate.solved.meshes[s].mesh;
    });
  }
  return outline;
}

Assessment Realize(SearchSpace& space, Candidate candidate) {
  const PlanRequest& request = space.request();
  Outline& outline = candidate.outline;
  outline.headroom.resize(outline.stages.size());
  outline.host_headroom.resize(outline.stages.size());
  std::vector<int> slices(outline.stages.size(), 1);
  const auto assess = [&] {
    for (int s = 0; s < std::ssize(slices); ++s) {
      if (slices[s] > 1) SliceBlocks(request.step, s, slices[s], candidate.solved.plan);
    }
    return Assess(request, candidate.solved.plan);
  };
  Assessment assessment = assess();
  for (int round = 1;; ++round) {
    while (outline.may_slice && SliceFiner(request, assessment, slices)) assessment = assess();
    if (assessment.fits || !candidate.solved.fits || round > kMostTightenings) break;
    Tighten(space, assessment, round, candidate);
    // Its meshes have had their contest, so others are tried only if one no longer fits.
    std::optional<Candidate> again = SolveOutline(space, OnItsMeshes(candidate), kInfeasible);
    if (!again)
      again = SolveOutline(space, outline, kInfeasible, PipelineSolver::Otherwise::kSmallest);
    candidate.solved = std::move(again->solved);
    assessment = assess();
  }
  // To recompute routed experts repeats their exchange, and a plan that offloads is short of memory
  // indeed. For those, spare memory is worth more lowerings.
  if (assessment.fits && (!space.routed().empty() || assessment.prediction.HostBytes() > 0))
    UseSpareMemory(space, std::move(candidate), slices, assessment);
  return assessment;
}

std::vector<int> MicrobatchCounts(const PlanRequest& request) {
  if (request.options.microbatches) return {*request.options.microbatches};
  if (!request.step.row_coupling.empty()) return {1};
  std::set<int> counts;
  for (int64_t count = 1; count <= std::min(request.batch, kMostSearchedMicrobatches); ++count) {
    if (request.batch % count == 0) counts.insert(count);
  }
  for (int64_t rows = 1; rows < request.batch; rows *= 2) {
    const int64_t count = CeilDiv(request.batch, rows);
    if (count <= kMostSearchedMicrobatches) counts.insert(count);
  }
  return {counts.begin(), counts.end()};
}

}  // namespace partita
