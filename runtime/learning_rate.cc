#include "runtime/learning_rate.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace partita {

double LearningRate::At(int64_t step, int64_t total_steps) const {
  const double top = peak.value();
  if (step <= warmup_steps) return top * step / warmup_steps;
  if (decay == Decay::kConstant) return top;
  const double length = std::max<int64_t>(decay_steps.value_or(total_steps) - warmup_steps, 1);
  const double done = std::min((step - 1 - warmup_steps) / length, 1.0);
  const double left =
      decay == Decay::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return least + (top - least) * left;
}

std::string LearningRate::Description(int64_t total_steps) const {
  std::string text = fmt::to_string(peak.value());
  if (warmup_steps > 0) text += fmt::format(", reached at step {}", warmup_steps);
  if (decay == Decay::kConstant) return text;
  return fmt::format("{}, then falling {} to {} after step {}", text,
                     decay == Decay::kLinear ? "in a line" : "along a cosine", least,
                     decay_steps.value_or(total_steps));
}

}  // namespace partita
