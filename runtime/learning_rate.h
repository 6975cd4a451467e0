#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace partita {

struct LearningRate {
  enum class Decay : uint8_t { kConstant, kLinear, kCosine };

  // By default 0.001, 2e-5 for weights that come from a Hugging Face folder, or 2e-4 for adapters.
  std::optional<double> peak;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  // The step, counted from the start, by which the rate has fallen to `least`. By default the last.
  std::optional<int64_t> decay_steps;
  double least = 0;

  // These two need `peak`.
  // Steps count from 1. The warm-up's last step, and the one after it, have the peak rate.
  double At(int64_t step, int64_t total_steps) const;
  // Such as "0.01, reached at step 10, then falling in a line to 0 after step 100".
  std::string Description(int64_t total_steps) const;
};

}  // namespace partita
