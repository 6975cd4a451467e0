#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "api/calibration/probes.h"
#include "cost_model/fit/fit.h"

namespace partita {

// A probe at one size. Each sample's weight is its share of the step.
struct ProbeTiming {
  std::string name;
  ProbeScale scale;
  std::vector<KernelSample> samples;  // The mean over the ranks.
  double seconds = 0;                 // Their sum over a step.
  double own_slowness = 1;            // This rank's sum over that.
  // Likewise a whole step on whichever rank was slowest in it, interruptions included.
  double slowness_in_step = 1;
};

// Every rank trains each probe alone, at the same time as the others, so that they compete for
// memory as in a job. A probe grows until its step takes `long_seconds` or memory runs short. Once
// its weights may grow no more, its data does. None grows after `deadline`, in SteadySeconds.
std::vector<ProbeTiming> TimeProbes(const Ranks& ranks, const RunningDevice& device,
                                    std::span<const Probe> probes, double long_seconds,
                                    double deadline);

}  // namespace partita
