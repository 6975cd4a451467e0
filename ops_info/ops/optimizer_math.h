#pragma once

// The optimizers' rules, which are PyTorch's. A kernel makes one SgdStep or AdamWStep, leaves
// everything as it is unless `applies`, and otherwise calls Update on each element.

#include <cmath>

#include "ops_info/ops/host_device.h"

namespace partita {

// Indices into the float64 vector `settings`.
enum OptimizerSetting : unsigned char {
  kLearningRate,
  kWeightDecay,
  kMomentum,
  kBeta1,
  kBeta2,
  kEpsilon,
  kStep,          // 1 for the first update.
  kClipNorm,      // 0 turns clipping off.
  kGradientUnit,  // What one unit of a raw gradient is worth: the inverse of the loss scale.
  kSettingCount,
};

// Indices into the float64 vector `totals`, which holds sums over the whole batch.
enum StepTotal : unsigned char {
  kLossSum,
  kCount,    // Of the loss's terms.
  kSquares,  // Of the raw gradients.
  kCorrect,
  kTotalCount,
};

// What turns a raw gradient into the gradient of the mean loss.
PARTITA_HOST_DEVICE double MeanGradientFactor(const double* settings, const double* totals) {
  return settings[kGradientUnit] / (totals[kCount] > 1 ? totals[kCount] : 1);
}

// Before clipping.
PARTITA_HOST_DEVICE double GradientNorm(const double* settings, const double* totals) {
  return std::sqrt(totals[kSquares]) * MeanGradientFactor(settings, totals);
}

// What turns a raw gradient into the clipped one that the optimizer uses.
PARTITA_HOST_DEVICE double ClippedGradientFactor(const double* settings, const double* totals) {
  const double room = settings[kClipNorm] / (GradientNorm(settings, totals) + 1e-6);
  return MeanGradientFactor(settings, totals) * (settings[kClipNorm] > 0 && room < 1 ? room : 1);
}

// A loss that is not finite may have a gradient that is, as an absolute error does.
PARTITA_HOST_DEVICE bool IsSoundStep(const double* settings, const double* totals) {
  return std::isfinite(totals[kLossSum]) && std::isfinite(GradientNorm(settings, totals));
}

template <typename T>
struct SgdStep {
  PARTITA_HOST_DEVICE SgdStep(const double* settings, const double* totals, bool decay)
      : applies(IsSoundStep(settings, totals)),
        gradient_factor(ClippedGradientFactor(settings, totals)),
        learning_rate(settings[kLearningRate]),
        weight_decay(decay ? settings[kWeightDecay] : 0),
        momentum(settings[kMomentum]) {}

  PARTITA_HOST_DEVICE void Update(T& weight, T raw_gradient) const {
    weight -= learning_rate * (raw_gradient * gradient_factor + weight_decay * weight);
  }

  // The velocity starts at zero.
  PARTITA_HOST_DEVICE void Update(T& weight, T& velocity, T raw_gradient) const {
    velocity = momentum * velocity + (raw_gradient * gradient_factor + weight_decay * weight);
    weight -= learning_rate * velocity;
  }

  bool applies;
  T gradient_factor;
  T learning_rate;
  T weight_decay;
  T momentum;
};

template <typename T>
struct AdamWStep {
  PARTITA_HOST_DEVICE AdamWStep(const double* settings, const double* totals, bool decay)
      : applies(IsSoundStep(settings, totals)),
        gradient_factor(ClippedGradientFactor(settings, totals)),
        weight_factor(decay ? 1 - settings[kLearningRate] * settings[kWeightDecay] : 1),
        m_rate(1 - settings[kBeta1]),
        v_rate(1 - settings[kBeta2]),
        step_size(settings[kLearningRate] / (1 - std::pow(settings[kBeta1], settings[kStep]))),
        root_correction(1 / std::sqrt(1 - std::pow(settings[kBeta2], settings[kStep]))),
        epsilon(settings[kEpsilon]) {}

  // m and v are the running means of the gradient and of its square.
  PARTITA_HOST_DEVICE void Update(T& weight, T& m, T& v, T raw_gradient) const {
    const T gradient = raw_gradient * gradient_factor;
    m += m_rate * (gradient - m);
    v += v_rate * (gradient * gradient - v);
    weight = weight * weight_factor - step_size * m / (std::sqrt(v) * root_correction + epsilon);
  }

  bool applies;
  T gradient_factor;
  T weight_factor;
  T m_rate;
  T v_rate;
  T step_size;
  T root_correction;
  T epsilon;
};

}  // namespace partita
