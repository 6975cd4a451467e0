// The vectorised functions over their whole ranges, judged element by element.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/cpu/backend.h"
#include "tests/runtime/kernel_harness.h"

namespace partita {
namespace {

using Limits = std::numeric_limits<float>;

// Dense near 0, sparse out to the largest floats, and the special values.
Array Arguments() {
  std::vector<double> values = {
      0, -0.0, Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN(), 88.7, 88.8};
  for (int i = -6000; i <= 6000; ++i) values.push_back(i / 500.0);
  for (int i = -1000; i <= 1000; ++i) values.push_back(i / 10.0);
  for (int i = -1480; i < 1280; ++i)
    values.insert(values.end(), {std::exp2(i / 10.0), -std::exp2(i / 10.0)});
  return Array::FromDoubles({std::ssize(values)}, values, DType::kFloat32);
}

// Each result is within `steps` units of its last place, plus `floor`.
void ExpectAccurate(const Trial& trial, double steps, double floor,
                    double largest_argument = INFINITY) {
  const std::vector<double> x = trial.inputs.back().ToDoubles();
  const std::vector<double> want = EvaluateReference(trial.call, trial.inputs)[0].ToDoubles();
  const std::vector<double> got = RunTrial(*MakeCpuBackend(1), trial)[0].ToDoubles();
  for (size_t i = 0; i < x.size(); ++i) {
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::abs(x[i]) > largest_argument) continue;
    ASSERT_TRUE(std::isfinite(want[i]) &&
                std::abs(got[i] - want[i]) <= steps * Limits::epsilon() * std::abs(want[i]) + floor)
        << trial.call.op << "(" << x[i] << ") is " << got[i] << ", not " << want[i];
  }
}

TEST(AccuracyTest, ExactFunctions) {
  for (const char* op : {"Relu", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "Neg", "Abs",
                         "Sign", "IsNaN", "IsInf"}) {
    ExpectAccurate(MakeTrial(op, {}, {Arguments()}), 0, 0);
  }
}

TEST(AccuracyTest, TranscendentalFunctions) {
  for (const char* op :
       {"Exp", "Log", "Tanh", "Erf", "Sigmoid", "Softplus", "Rsqrt", "Sin", "Cos"}) {
    // Subnormal results may become 0.
    ExpectAccurate(MakeTrial(op, {}, {Arguments()}), 4, 1.01 * Limits::min());
  }
}

TEST(AccuracyTest, ActivationsAndTheirGradients) {
  const Array x = Arguments();
  const Array ones = Array::FromDoubles({}, {1}, DType::kFloat32);
  // Their tails and their gradients' zeros are differences of numbers near 1.
  for (const std::string op : {"Gelu", "GeluTanh", "Silu"}) {
    ExpectAccurate(MakeTrial(op, {}, {x}), 4, Limits::epsilon());
    ExpectAccurate(MakeTrial(op + "Grad", {}, {ones, x}), 4, Limits::epsilon(),
                   /*largest_argument=*/1e18);
  }
}

TEST(AccuracyTest, EveryHalfWidensExactlyAndEveryTieRoundsToEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Array halves(dtype, {1 << 16});
    std::iota(halves.values<uint16_t>().begin(), halves.values<uint16_t>().end(), 0);
    ExpectAccurate(MakeTrial("Cast", {{"to", static_cast<int>(DType::kFloat32)}}, {halves}), 0, 0);

    std::vector<double> values = halves.ToDoubles();
    for (int64_t i = 0; i + 1 < halves.size(); ++i)
      values.push_back((values[i] + values[i + 1]) / 2);
    values.insert(values.end(), {65519, 65520, Limits::max(), Limits::denorm_min()});
    const Array floats = Array::FromDoubles({std::ssize(values)}, values, DType::kFloat32);
    ExpectAccurate(MakeTrial("Cast", {{"to", static_cast<int>(dtype)}}, {floats}), 0, 0);
  }
}

TEST(AccuracyTest, DropoutCarriesIntoTheCountersHighWord) {
  const Array ones = Array::FromDoubles({1, 200}, std::vector(200, 1.0), DType::kFloat32);
  Trial trial = MakeTrial("Dropout", {{"rate", 0.5}, {"stream", 3}},
                          {ones, Array::FromInts({3}, {-7, 11, 0})});
  trial.call.input_shards[0].dims[1] = {
      {.extent = int64_t{1} << 40, .begin = (int64_t{1} << 34) - 77, .size = 200}};
  trial.call.output_shards[0] = trial.call.input_shards[0];
  ExpectMatchesReference(*MakeCpuBackend(1), trial);
}

}  // namespace
}  // namespace partita
