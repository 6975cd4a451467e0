#pragma once

#include <optional>
#include <vector>

#include "planner/search/pipeline.h"
#include "program/simulate/simulator.h"

namespace partita {

// What the simulator walks. A stage's first rank stands for all of it, so it takes on the device
// of the weakest.
struct StandIns {
  std::vector<Program> programs;  // For each stage.
  Cluster cluster;
};

StandIns StandInsOf(const PlanRequest& request, const Plan& plan);

// A plan with what the simulator makes of it.
struct Assessment {
  Plan plan;
  Prediction prediction;  // For the first rank of each stage, which holds the most.
  bool fits = false;
};

Assessment Assess(const PlanRequest& request, Plan plan);

// By how many bytes a stage passes its limit. Negative if it has room to spare.
double Overflow(const PlanRequest& request, const Assessment& assessment, int stage);
// The same on the host. A `memory-limit` above the devices' own lifts that limit too.
double HostOverflow(const PlanRequest& request, const Assessment& assessment, int stage);

// A plan as the tables see it.
struct Candidate {
  Outline outline;
  PipelineSolver::Solved solved;
};

std::optional<Candidate> SolveOutline(
    SearchSpace& space, Outline outline, double threshold,
    PipelineSolver::Otherwise otherwise = PipelineSolver::Otherwise::kGiveUp);

// Its outline, with only the mesh that each stage chose.
Outline OnItsMeshes(const Candidate& candidate);

// More slices than this leave hardly less: what is as wide as the model stays whole.
inline constexpr int kMostSearchedSlices = 16;

// Lowers and simulates a candidate. The tables hardly see temporary buffers. So where an arena
// overflows, its blocks are sliced if those are large, and else its stage is given less room and
// solved again. With routed experts or offloading, a stage is also given the room that it turns out
// to have.
Assessment Realize(SearchSpace& space, Candidate candidate);

// The micro-batch counts worth trying, in ascending order.
std::vector<int> MicrobatchCounts(const PlanRequest& request);

}  // namespace partita
