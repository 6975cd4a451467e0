#pragma once

#include <cstdint>
#include <vector>

#include "program/program.h"

namespace partita {

// When one rank did what in a step, simulated or measured, in seconds from the step's start. It
// points into that rank's Program.
struct Timeline {
  struct Slice {
    int entry = 0;  // Of the schedule.
    const Step* step = nullptr;
    double start = 0;
    double end = 0;
  };

  std::vector<Slice> segments;  // One for each entry, with no step.
  std::vector<Slice> compute;   // What held the device, waits included.
  std::vector<Slice> traffic;   // Collectives and messages, while under way.
  std::vector<Slice> host;      // Copies to and from the host, while under way.
};

// Which of the schedule's entries a timeline shows step by step, so that they have at most
// `most_steps` in all. Each segment's first run comes before any repeat.
std::vector<bool> DetailedEntries(const Program& program, int64_t most_steps);

}  // namespace partita
