// PyTorch's Muon, with Nesterov's momentum and the rate of `match_rms_adamw`.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "ops_info/ops/functions.h"
#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

// Each iteration takes a singular value s to kLinear s + kCubic s^3 + kQuintic s^5.
constexpr int kIterations = 5;
constexpr double kLinear = 3.4445;
constexpr double kCubic = -4.7750;
constexpr double kQuintic = 2.0315;
constexpr double kLeastNorm = 1e-7;
// The usual root mean square of AdamW's updates, at a rate of 1.
constexpr double kAdamWSize = 0.2;

// Sums and coefficients need more than 16 bits.
Value Wide(Value x) { return Cast(x, AccumulatorOf(x.dtype())); }

// Each matrix's singular values are then at most 1.
Value Normalized(Value x) {
  const Value wide = Wide(x);
  const Value squares = x.rank() == 2 ? ReduceSum(ReduceSum(wide * wide, {0}), {0})
                                      : ReduceSum(ReduceSum(wide * wide, {-1}, true), {-2}, true);
  const Value norm = Unary("Sqrt", squares);
  return Wide(x) / Binary("Max", norm, ScalarLike(norm, kLeastNorm));
}

// Newton and Schulz's iteration, which keeps the singular vectors and takes the values towards 1.
Value Orthogonalized(Value x) {
  const bool is_tall = x.dim(-2) > x.dim(-1);  // The Gram matrix is of the shorter side.
  const std::string_view stack = std::string_view("abcdefgh").substr(0, x.rank() - 2);
  const std::string squaring =
      is_tall ? fmt::format("{0}ki,{0}kj->{0}ij", stack) : fmt::format("{0}ik,{0}jk->{0}ij", stack);
  for (int i = 0; i < kIterations; ++i) {
    const Value gram = Einsum(squaring, {x, x});
    const Value quintic = Wide(MatMul(gram, gram)) * kQuintic;
    const Value mixing = Cast(quintic + Wide(gram) * kCubic, x.dtype());
    const Value mixed = Wide(is_tall ? MatMul(x, mixing) : MatMul(mixing, x));
    x = Cast(mixed + Wide(x) * kLinear, x.dtype());
  }
  return x;
}

class MuonInfo : public OptimizerInfo {
 public:
  std::string_view Name() const override { return "muon"; }

  void WriteUpdate(UpdateBuilder& update) const override {
    update.SetStackRank(update.weight().rank() - 2);
    const Value gradient = update.Gradient();
    const Value momentum = update.Setting(kMomentum);
    const Value old_mean = update.State("mean");
    const Value mean = gradient + (old_mean - gradient) * momentum;
    update.Assign(old_mean, mean);

    // It travels in the run's precision, unless that is float16, which a gradient may underflow.
    Value ahead = gradient + (mean - gradient) * momentum;
    if (update.precision() != DType::kFloat16) ahead = Cast(ahead, update.precision());
    const Value start = Cast(Normalized(update.Whole(ahead)), update.precision());
    const Value direction = Wide(update.Whole(Orthogonalized(start)));

    const Value weight = update.weight();
    const Value rate = update.Setting(kLearningRate);
    const double scale = kAdamWSize * std::sqrt(std::max(weight.dim(-2), weight.dim(-1)));
    const Value decay = weight * update.Setting(kWeightDecay);
    update.Assign(weight, weight - (direction * scale + decay) * rate);
  }

  std::optional<double> DefaultMomentum() const override { return 0.95; }
  std::optional<OptimizerKind> Delegate(ParameterRole role) const override {
    if (role != ParameterRole::kOther) return std::nullopt;
    return OptimizerKind::kAdamW;
  }
};

}  // namespace

const OptimizerInfo& MuonOptimizer() {
  static const MuonInfo kInfo;
  return kInfo;
}

}  // namespace partita
