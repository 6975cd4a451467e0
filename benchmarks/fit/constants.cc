#include "benchmarks/fit/constants.h"

#include <algorithm>
#include <cmath>

#include "benchmarks/fit/scores.h"
#include "cost_model/fit/least_squares.h"

#define FIELD(name) #name, [](Cluster& cluster) -> double& { return cluster.name; }

namespace partita {
namespace {

// How much slower than the presets a trainer of unknown speed is expected to be, as a logarithm.
constexpr double kScaleSpread = 0.15;

// `deviations` are the constants' distances from their priors, in spreads.
Presets With(Presets presets, const std::vector<Constant>& constants,
             const std::vector<double>& deviations) {
  for (size_t i = 0; i < constants.size(); ++i) {
    const Constant& constant = constants[i];
    double value = constant.prior * std::exp(constant.spread * deviations[i]);
    if (constant.most > 0) value = std::min(value, constant.most);
    for (auto& [name, cluster] : presets) {
      if (name.starts_with(constant.gpus)) constant.place(cluster) = value;
    }
  }
  return presets;
}

// Its square is Cauchy's loss, so that a few wild measurements do not pull the fit.
double Robust(double error) {
  return std::copysign(std::sqrt(2 * std::log1p(error * error / 2)), error);
}

}  // namespace

std::vector<Constant> LinkConstants() {
  return {{"a100", FIELD(inside_node.efficiency), 0.8, 0.2, 1},
          {"h100", FIELD(inside_node.efficiency), 0.8, 0.2, 1},
          {"a100", FIELD(inside_node.latency_seconds), 7e-6, 0.5},
          {"h100", FIELD(inside_node.latency_seconds), 7e-6, 0.5},
          {"a100", FIELD(inside_node.hop_seconds), 0.6e-6, 0.5},
          {"h100", FIELD(inside_node.hop_seconds), 0.6e-6, 0.5},
          {"", FIELD(inside_node.handshake_seconds), 4e-6, 0.7},
          {"", FIELD(inside_node.eager_efficiency), 0.5, 0.3, 1},
          {"h100", FIELD(inside_node.switch_reduce_bandwidth), 270e9, 0.2},
          {"", FIELD(between_nodes.efficiency), 0.92, 0.05, 1},
          {"", FIELD(between_nodes.latency_seconds), 15e-6, 0.5},
          {"", FIELD(between_nodes.hop_seconds), 4e-6, 0.2},
          {"", FIELD(between_nodes.handshake_seconds), 7e-6, 0.3},
          {"", FIELD(between_nodes.eager_efficiency), 0.5, 0.15, 1}};
}

// The limits on matrix rates are about the best that a lone large product reaches within the power
// limit. They keep the fit from explaining a better trainer by a faster device.
std::vector<Constant> DeviceConstants() {
  return {{"a100", FIELD(device.matrix_flops_16), 270e12, 0.08, 295e12},
          {"h100", FIELD(device.matrix_flops_16), 750e12, 0.08, 810e12},
          {"", FIELD(device.attention_efficiency), 0.7, 0.15, 1},
          {"", FIELD(device.tile_startup_depth), 128, 0.4},
          {"", FIELD(overlap_slowdown), 0.15, 0.5, 1}};
}

Presets Fit(const Presets& presets, const std::vector<Constant>& constants,
            const std::vector<Measurement>& measurements, const std::string& left_out) {
  std::vector<Measurement> kept = measurements;
  std::erase_if(kept, [&](const Measurement& one) { return one.source == left_out; });
  const Residuals residuals = [&](const std::vector<double>& deviations) {
    const Presets trial = With(presets, constants, deviations);
    std::vector<double> errors = deviations;
    for (const Score& score : Scores(kept, Ratios(kept, trial))) {
      double scale = 1;
      if (score.target.kind == Measurement::Target::Kind::kMedianAfterScale) {
        scale = score.Scale();
        errors.push_back(std::log(scale) / kScaleSpread);
      }
      for (const double ratio : score.ratios) {
        errors.push_back(Robust(std::log(ratio / scale) / (score.target.error / 2)));
      }
    }
    return errors;
  };
  return With(presets, constants, LeastSquares(residuals, std::vector<double>(constants.size())));
}

}  // namespace partita
