#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "api/profile.h"
#include "api/train.h"

namespace partita {

struct BenchOptions {
  int64_t steps = 5;
  bool profile = false;  // As many steps again are timed piece by piece.
  std::string trace_file;
};

struct Benchmark {
  double step_seconds = 0;  // The median.
  // From the start to the end of the first step: loading, planning and preparing included.
  double first_step_seconds = 0;
  double predicted_step_seconds = 0;
  // Of the fullest device. On a CPU it is the process's resident memory, its code included.
  int64_t peak_bytes = 0;
  int64_t predicted_peak_bytes = 0;
  int64_t rows = 0;  // In a step.
  int64_t tokens = 0;
  double product_flops = 0;
  std::optional<Profile> profile;
};

// Times steps on random weights and one random batch, after one to warm up. The result is whole on
// the first rank.
Benchmark Bench(const Ranks& ranks, RunOptions run, const BenchOptions& options,
                const std::function<void(const TrainProgress&)>& on_step = {});

}  // namespace partita
