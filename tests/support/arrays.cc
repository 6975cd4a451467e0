#include "tests/support/arrays.h"

#include <cmath>
#include <random>
#include <vector>

namespace partita {
namespace {

template <typename T, typename Near>
testing::AssertionResult Compare(const std::vector<T>& actual, const std::vector<T>& expected,
                                 const Near& near) {
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || near(actual[i], expected[i])) continue;
    return testing::AssertionFailure() << fmt::format("element {} of {} is {}, not {}", i,
                                                      actual.size(), actual[i], expected[i]);
  }
  return testing::AssertionSuccess();
}

}  // namespace

Array RandomArray(const TensorType& type, uint64_t seed, double low, double high) {
  std::mt19937_64 engine(seed);
  std::vector<double> values(NumElements(type.shape));
  for (double& value : values) {
    const double unit = (engine() >> 11) * 0x1p-53;
    value = low + (IsFloat(type.dtype) ? unit * (high - low) : std::floor(unit * (high - low + 1)));
  }
  return Array::FromDoubles(type.shape, values, type.dtype);
}

testing::AssertionResult ArraysNear(const Array& actual, const Array& expected, double tolerance) {
  const TensorType actual_type{actual.dtype(), actual.shape()};
  const TensorType expected_type{expected.dtype(), expected.shape()};
  if (actual_type != expected_type) {
    return testing::AssertionFailure()
           << "the type is " << ToString(actual_type) << ", not " << ToString(expected_type);
  }
  if (!IsFloat(actual.dtype())) {
    return Compare(actual.ToInts(), expected.ToInts(), [](int64_t, int64_t) { return false; });
  }
  return Compare(actual.ToDoubles(), expected.ToDoubles(), [&](double a, double b) {
    if (!std::isfinite(b)) return std::isnan(a) && std::isnan(b);
    return std::abs(a - b) <= tolerance * (1 + std::abs(b));
  });
}

double ToleranceOf(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16: return 0x1p-6;
    case DType::kFloat16: return 0x1p-9;
    case DType::kFloat32: return 1e-5;
    case DType::kFloat64: return 1e-12;
    default: return 0;
  }
}

}  // namespace partita
