#include "planner/search/candidate.h"

#include <set>
#include <utility>

#include "graph/arithmetic.h"
#include "program/lower/lowering.h"

namespace partita {
namespace {

constexpr int kMostTightenings = 4;
constexpr int kMostLoosenings = 3;
constexpr int64_t kMostSearchedMicrobatches = 1 << 13;

// Lets the tables give a stage so many bytes more than it took.
void LimitStage(SearchSpace& space, int stage, double more, Candidate& candidate) {
  const double limit = PipelineSolver(space, candidate.outline).LoadOf(stage).memory_limit;
  candidate.outline.headroom[stage] += limit - candidate.solved.bytes[stage] - more;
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

// The tables count memory as if nothing were fused, so a stage may recompute though it has room.
void UseSpareMemory(SearchSpace& space, Candidate candidate, Assessment& best) {
  const PlanRequest& request = space.request();
  for (int round = 0; round < kMostLoosenings; ++round) {
    std::set<int> loose;
    for (OperatorId op = 0; op < std::ssize(best.plan.operators); ++op) {
      if (best.plan.operators[op].recompute != Recompute::kNone)
        loose.insert(best.plan.StageOf(op));
    }
    std::erase_if(loose, [&](int stage) { return Overflow(request, best, stage) >= 0; });
    if (loose.empty()) return;
    for (const int stage : loose)
      LimitStage(space, stage, -Overflow(request, best, stage), candidate);
    std::optional<Candidate> again = SolveOutline(space, OnItsMeshes(candidate), kInfeasible);
    if (!again || again->solved.bytes == candidate.solved.bytes) return;
    Assessment looser = Assess(request, std::move(again->solved.plan));
    if (!looser.fits || looser.prediction.step_seconds >= best.prediction.step_seconds) return;
    candidate.solved = std::move(again->solved);
    best = std::move(looser);
  }
}

}  // namespace

double Overflow(const PlanRequest& request, const Assessment& assessment, int stage) {
  const Device device = request.cluster.WeakestOf(assessment.plan.devices.stages()[stage].ranks);
  return assessment.prediction.ranks[stage].peak_bytes - request.MemoryLimit(device);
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
  const auto [programs, cluster] = StandInsOf(request, plan);
  Assessment assessment{std::move(plan), Simulate(programs, cluster), true};
  for (int stage = 0; stage < std::ssize(programs); ++stage)
    assessment.fits &= Overflow(request, assessment, stage) <= 0;
  return assessment;
}

std::optional<Candidate> SolveOutline(SearchSpace& space, Outline outline, double threshold,
                                      PipelineSolver::Otherwise otherwise) {
  std::optional<PipelineSolver::Solved> solved =
      PipelineSolver(space, outline).Solve(outline.bounds, threshold, otherwise);
  if (!solved) return std::nullopt;
  return Candidate{std::move(outline), std::move(*solved)};
}

Assessment Realize(SearchSpace& space, Candidate candidate) {
  const PlanRequest& request = space.request();
  Outline& outline = candidate.outline;
  outline.headroom.resize(outline.stages.size());
  Assessment assessment = Assess(request, std::move(candidate.solved.plan));
  for (int round = 1; round <= kMostTightenings && !assessment.fits && candidate.solved.fits;
       ++round) {
    for (int s = 0; s < std::ssize(outline.stages); ++s) {
      const double overflow = Overflow(request, assessment, s);
      if (overflow > 0) LimitStage(space, s, -overflow * round, candidate);
    }
    // Its meshes have had their contest, so others are tried only if one no longer fits.
    std::optional<Candidate> again = SolveOutline(space, OnItsMeshes(candidate), kInfeasible);
    if (!again)
      again = SolveOutline(space, outline, kInfeasible, PipelineSolver::Otherwise::kSmallest);
    candidate.solved = std::move(again->solved);
    assessment = Assess(request, std::move(candidate.solved.plan));
  }
  // To recompute routed experts repeats their exchange, so spare memory is worth more lowerings.
  if (assessment.fits && !space.routed().empty() && space.modes().size() > 1)
    UseSpareMemory(space, std::move(candidate), assessment);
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
