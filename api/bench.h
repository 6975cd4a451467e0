#pragma once

#include <cstdint>
#include <functional>

#include "api/train.h"

namespace partita {

struct Benchmark {
  double step_seconds = 0;  // The median.
  double predicted_step_seconds = 0;
  // Of the fullest device. On a CPU it is the process's resident memory, its code included.
  int64_t peak_bytes = 0;
  int64_t predicted_peak_bytes = 0;
  int64_t rows = 0;  // In a step.
  int64_t tokens = 0;
  double product_flops = 0;
};

// Times `steps` steps on random weights and data, after one to warm up. The result is whole on the
// first rank.
Benchmark Bench(const Ranks& ranks, RunOptions run, int64_t steps,
                const std::function<void(const TrainProgress&)>& on_step = {});

}  // namespace partita
