#pragma once

#include <vector>

#include "program/plan.h"
#include "program/program.h"

namespace partita {

struct Task {
  Phase phase = Phase::kForward;
  int chunk = 0;
  int microbatch = 0;

  bool operator==(const Task&) const = default;
};

// For each stage, its passes in order, with the segments around them that post their receives and
// wait for their sends. No rank ever waits for something that comes later in the stages' common
// order, so the schedules cannot deadlock, even where a send waits for its receive.
std::vector<std::vector<Task>> MakeSchedules(const Plan& plan,
                                             const std::vector<Crossing>& crossings, bool training);

// How many micro-batches' activations a stage holds at once, in a pipeline whose chunks go round
// the stages `rounds` times. A chunk's count as that share of its stage's.
double MicrobatchesInFlight(ScheduleKind kind, int stage, int stages, int rounds, int microbatches);

// The pipeline's idle time, in one stage's times for one micro-batch.
double BubbleMicrobatches(ScheduleKind kind, int stages, int rounds);

}  // namespace partita
