#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cost_model/cluster.h"

namespace partita {

using Presets = std::map<std::string, Cluster>;

// The built-in preset of each GPU that the tables may name.
Presets GpuPresets();

// A time that someone published, and how to predict it.
struct Measurement {
  // What a group of measurements must come within. Where the software's speed is not known, the
  // error is taken after one scale for the group.
  struct Target {
    enum class Kind : uint8_t { kMean, kMedian, kMedianAfterScale };

    Kind kind = Kind::kMedian;
    double error = 0;
  };

  std::string name;
  std::string source;
  std::string group;
  Target target;
  std::string sweep;  // Runs that differ only in layout share one.
  std::string preset;
  double seconds = 0;
  std::function<double(const Cluster& preset)> predict;
};

std::vector<Measurement> ReadCollectives(const std::string& path);

// Plans and lowers each run once, so that predicting it only simulates.
std::vector<Measurement> ReadRuns(const std::string& path);

// Predicted over measured time.
std::vector<double> Ratios(const std::vector<Measurement>& measurements, const Presets& presets);

}  // namespace partita
