#pragma once

#include <vector>

#include "program/plan/plan.h"
#include "program/program.h"

namespace partita {

struct Task {
  Phase phase = Phase::kForward;
  int chunk = 0;
  int microbatch = 0;
  int peer_chunk = kNone;
  int exchange = kNone;      // Sends and receives of one number are one launch.
  bool takes_turns = false;  // With the next task, which is the backward pass to this forward one.

  bool operator==(const Task&) const = default;
};

// For each stage, its passes in order, and between them the segments that send, receive, and wait
// for sends. All are placed by one clock, on which a message's two ends have the same time. So the
// earliest unfinished task can always run, even if every launch holds up all that follows it.
std::vector<std::vector<Task>> MakeSchedules(const Plan& plan,
                                             const std::vector<Crossing>& crossings, bool training,
                                             bool takes_turns = false);

// How many micro-batches' activations a stage holds at once, in a pipeline whose chunks go round
// the stages `rounds` times. A chunk's count as that share of its stage's.
double MicrobatchesInFlight(ScheduleKind kind, int stage, int stages, int rounds, int microbatches,
                            bool takes_turns = false);

// The share of a stage's passes that have another to take turns with. The rest fill the pipeline
// and drain it.
double PairedShare(int stage, int stages, int rounds, int microbatches);

}  // namespace partita
