#pragma once

namespace partita {

// Scales the loss so that float16 gradients neither vanish nor overflow, by the rule of PyTorch's
// GradScaler. All ranks see the same global norm, so they agree on it.
struct LossScale {
  static constexpr int kStepsToGrow = 2000;
  // Gradients that overflow even below this scale are not finite in themselves.
  static constexpr double kLeast = 1e-4;

  void Update(bool overflowed) {
    good_steps = overflowed ? 0 : (good_steps + 1) % kStepsToGrow;
    if (good_steps == 0) value *= overflowed ? 0.5 : 2;
  }

  double value = 65536;
  int good_steps = 0;  // Since it last changed.
};

}  // namespace partita
