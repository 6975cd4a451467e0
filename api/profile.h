#pragma once

#include <span>
#include <string>
#include <vector>

#include "cost_model/cluster.h"
#include "runtime/executor.h"

namespace partita {

// Like steps of one rank's program, summed over one training step.
struct ProfileRow {
  std::string name;      // The operator, or what else the steps do, such as "copy" or "wait".
  std::string operands;  // The inputs' types. Empty in a row for a whole operator.
  double calls = 0;
  double seconds = 0;
  double flops = 0;
  double bytes = 0;
  // That work at the device's rates of arithmetic and memory. 0 for traffic and for the host's.
  double roofline_seconds = 0;
};

// Both lists have the slowest first.
struct Profile {
  double step_seconds = 0;  // From the start of the first step to the end of the last.
  std::vector<ProfileRow> operators;
  std::vector<ProfileRow> kernels;
};

// The mean over training steps, of which `steps` holds the timings.
Profile MakeProfile(std::span<const std::vector<StepTiming>> steps, const Device& device);

}  // namespace partita
