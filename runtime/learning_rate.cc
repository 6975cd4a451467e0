#include "runtime/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace partita {

double LearningRate::At(int64_t step, int64_t total_steps) const {
  if (step <= warmup_steps) return peak * step / warmup_steps;
  if (decay == Decay::kConstant) return peak;
  const double length = std::max<int64_t>(decay_steps.value_or(total_steps) - warmup_steps, 1);
  const double done = std::min((step - 1 - warmup_steps) / length, 1.0);
  const double left =
      decay == Decay::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return least + (peak - least) * left;
}

}  // namespace partita
