#include <gmock/gmock.h>

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/ops/optimizer_math.h"

namespace partita {
namespace {

using Vector = std::vector<double>;

std::vector<Array> Apply(const std::string& op, const Attributes& attributes,
                         const std::vector<Array>& inputs) {
  OpTypes types{attributes};
  for (const Array& input : inputs) types.inputs.push_back({input.dtype(), input.shape()});
  types.outputs = InfoOf(op).Infer(attributes, types.inputs);
  return EvaluateReference(WholeCall(op, types), inputs);
}

// The weights (1, -2) after a step for each gradient, clipped to norm 1. The raw gradients are sums
// over 4 rows under a loss scale of 8.
Vector Trained(const std::string& op, const Attributes& attributes, int states,
               const std::vector<Vector>& gradients = {{3, 4}, {0.3, -0.1}, {-1, 2}}) {
  std::vector<Array> state(1 + states, Array(DType::kFloat64, {2}));
  state[0] = Array::FromDoubles({2}, {1, -2});
  Vector settings(kSettingCount);
  settings[kLearningRate] = 0.1;
  settings[kWeightDecay] = 0.01;
  settings[kMomentum] = settings[kBeta1] = 0.9;
  settings[kBeta2] = 0.999;
  settings[kEpsilon] = 1e-8;
  settings[kClipNorm] = 1;
  settings[kGradientUnit] = 1.0 / 8;
  for (const Vector& gradient : gradients) {
    const Array raw = Array::FromDoubles({2}, {32 * gradient[0], 32 * gradient[1]});
    Vector totals(kTotalCount);
    totals[kCount] = 4;
    totals[kSquares] =
        Apply("AddSquares", {}, {Array(DType::kFloat64, {1}), raw})[0].ToDoubles()[0];
    ++settings[kStep];
    state.insert(state.end(), {raw, Array::FromDoubles({kSettingCount}, settings),
                               Array::FromDoubles({kTotalCount}, totals)});
    state = Apply(op, attributes, state);
  }
  return state[0].ToDoubles();
}

auto Near(const Vector& expected) {
  return testing::Pointwise(testing::DoubleNear(1e-13), expected);
}

TEST(Optimizers, FollowPyTorch) {
  EXPECT_THAT(Trained("SgdUpdate", {}, 0), Near({0.9547213515500024, -2.159442663100013}));
  EXPECT_THAT(Trained("SgdUpdate", {{"decay", 1}, {"has_velocity", 1}}, 1),
              Near({0.8197741110244102, -2.2757383138008023}));
  EXPECT_THAT(Trained("AdamWUpdate", {{"decay", 1}}, 2),
              Near({0.7795961739613093, -2.2280886828716713}));
}

TEST(Optimizers, AGradientThatIsNotFiniteChangesNothing) {
  const std::vector<Vector> gradients = {{INFINITY, 1}, {1, NAN}};
  EXPECT_EQ(Trained("SgdUpdate", {{"decay", 1}}, 0, gradients), (Vector{1, -2}));
  EXPECT_EQ(Trained("AdamWUpdate", {{"decay", 1}}, 2, gradients), (Vector{1, -2}));
}

TEST(Optimizers, NoClipNormAndNoRowsLeaveTheGradientAsItIs) {
  Vector settings(kSettingCount);
  Vector totals(kTotalCount);
  settings[kGradientUnit] = 1;
  totals[kSquares] = 1e6;
  EXPECT_EQ(ClippedGradientFactor(settings.data(), totals.data()), 1);
}

}  // namespace
}  // namespace partita
