#pragma once

namespace partita {

// Scales the loss so that float16 gradients neither vanish nor overflow, by the rule of PyTorch's
// GradScaler. All ranks see the same global norm, so they agree on it.
class LossScale {
 public:
  double value() const { return value_; }

  void Update(bool overflowed) {
    good_steps_ = overflowed ? 0 : (good_steps_ + 1) % kStepsToGrow;
    if (good_steps_ == 0) value_ *= overflowed ? 0.5 : 2;
  }

 private:
  static constexpr int kStepsToGrow = 2000;

  double value_ = 65536;
  int good_steps_ = 0;
};

}  // namespace partita
