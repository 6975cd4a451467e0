#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/train.h"

namespace partita {

// One way to run a job on the running ranks.
struct Configuration {
  std::string name;
  DType precision = DType::kFloat32;
  PlanningOptions planning;
  DeviceOptions device;
  bool optional = false;  // If the planner refuses it, it is skipped, with the reason.
  bool fp8 = false;       // As in JobOptions.
};

// The run's own plan, then `data`, `fsdp` and three random plans, in its precision and on its
// device.
std::vector<Configuration> DefaultConfigurations(const RunOptions& run);

// The largest errors that pass. docs/check.md gives the reasons for them.
struct Tolerances {
  double float16 = 1e-1;
  double bfloat16 = 2e-1;
  double float32 = 1e-3;
  double float64 = 1e-5;
  double integer = 0;  // The share of the elements that differ.
  // In 16 bits, for the parameters before a BatchNorm, whose gradients are judged together. By
  // default the precision's own, or 0.5 with micro-batches.
  std::optional<double> batch_norm;
  // The share of the largest gradient's norm below which an error's divisor does not fall. By
  // default 1e-3, or 1e-2 in 16 bits.
  std::optional<double> floor;
  // In FP8, where coupled rows run in micro-batches. The truth cannot follow that rounding.
  double fp8 = 4e-1;
};

struct CheckOptions {
  std::vector<Configuration> configurations;  // If empty, the default ones.
  DataFiles data;                             // Its first batch is used; without files, noise.
  Tolerances tolerances;
};

// How far one tensor lies from the truth.
struct Difference {
  std::string tensor;  // Such as "gradient of fc1.weight".
  // What computes it, such as "fc1/MatMul (MatMul), backward". A gradient to which several
  // operators add names them all.
  std::string source;
  double error = 0;  // Infinite if only one of the two is finite.
  double tolerance = 0;

  bool passes() const { return error <= tolerance; }
};

struct Verdict {
  std::string configuration;
  std::string skipped;  // Why it did not run, if it did not.
  int compared = 0;     // Tensors.
  Difference worst;     // For its tolerance.
  // In forward order for values, and then in backward order for gradients.
  std::optional<Difference> first_mismatch;
  // Rounding can tip a ReLU, a maximum or a comparison the other way. So after a mismatch, the
  // truth is computed again with the configuration's own choices, and that is what the fields
  // above refer to. This is then the largest error against the plain truth.
  std::optional<Difference> worst_with_other_branches;
};

struct CheckReport {
  bool passed = true;
  // These are filled only on the first rank.
  std::string weights;  // Where they came from, for people.
  std::string inputs;
  std::vector<Verdict> verdicts;
};

// Takes one training step in each configuration, from the same weights and inputs, and compares
// every operator's outputs and every gradient with those of float64 on one rank. The first rank
// holds all of them at once. All ranks must call it.
CheckReport Check(const Ranks& ranks, RunOptions run, const CheckOptions& options = {});

}  // namespace partita
