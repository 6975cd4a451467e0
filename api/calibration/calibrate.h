#pragma once

#include <string>
#include <vector>

#include "api/device.h"

namespace partita {

struct CalibrationOptions {
  DeviceOptions device;
  // The operators' own speeds are fitted in this one. Of the other width, only the matrix rate is.
  DType precision = DType::kFloat32;
  double seconds = 15;  // About how long it takes. With 0, all is measured at its smallest.
  std::string file;     // If given, the cluster is written there.
};

struct Calibration {
  // What was timed, beside what the fitted model makes of it.
  struct Measurement {
    std::string name;
    double seconds = 0;
    double fitted_seconds = 0;
  };

  Cluster cluster;
  std::vector<Measurement> steps;
  // Empty for a link that these ranks do not cross, which keeps its preset's figures.
  std::vector<Measurement> inside_node;
  std::vector<Measurement> between_nodes;
};

// Measures the running ranks, and fits the cost model. The result is whole on the first rank.
Calibration Calibrate(const Ranks& ranks, const CalibrationOptions& options);

// Gives the cluster its devices from the mean one and each rank's time over the mean's. A rank that
// is clearly unlike the usual one gets a device of its own. Where none is, all take `in_step` times
// as long as the mean, as each step waits for whichever is slowest in it.
void SetDevices(const Device& mean, const std::vector<double>& slowness, double in_step,
                Cluster& cluster);

// The errors' sum over the measured times' sum.
double ErrorOf(const std::vector<Calibration::Measurement>& measurements);

// For people: the main figures, and how well they fit.
std::string Summarize(const Calibration& calibration);
// The cluster's file, with that summary as a comment.
std::string FileText(const Calibration& calibration);

// If a step's time is far from its prediction: a sentence that says so, with the remedy. Else
// empty.
std::string CalibrationAdvice(double seconds, double predicted_seconds);

}  // namespace partita
