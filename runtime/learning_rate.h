#pragma once

#include <cstdint>
#include <optional>

namespace partita {

struct LearningRate {
  enum class Decay : uint8_t { kConstant, kLinear, kCosine };

  double peak = 1e-3;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  // The step, counted from the start, by which the rate has fallen to `least`. By default the last.
  std::optional<int64_t> decay_steps;
  double least = 0;

  // Steps count from 1. The warm-up's last step, and the one after it, have the peak rate.
  double At(int64_t step, int64_t total_steps) const;
};

}  // namespace partita
