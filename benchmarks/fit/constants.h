#pragma once

#include <string>
#include <vector>

#include "benchmarks/fit/measurements.h"

namespace partita {

// A field of the presets that is fitted, and what is believed of it beforehand.
struct Constant {
  std::string gpus;  // The start of the names of the presets that share it.
  std::string field;
  double& (*place)(Cluster&) = nullptr;
  double prior = 0;
  double spread = 0;  // The standard deviation of its logarithm.
  double most = 0;    // What the hardware allows, or 0 for no limit.
};

// Those that collectives decide, and those that training runs decide.
std::vector<Constant> LinkConstants();
std::vector<Constant> DeviceConstants();

// The presets with the constants that best explain the measurements, but for those of `left_out`.
// The search starts from the priors, whatever the presets hold.
Presets Fit(const Presets& presets, const std::vector<Constant>& constants,
            const std::vector<Measurement>& measurements, const std::string& left_out = "");

}  // namespace partita
