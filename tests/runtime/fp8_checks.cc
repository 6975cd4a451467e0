#include "tests/runtime/fp8_checks.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ops_info/fp8/description.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

// The copy of a matrix whose size changes from row to row and from block to block. It is made from
// the transpose if that is square.
std::vector<Array> UnevenFactor(Backend& backend, const fp8::Matrix& matrix, bool with_infinity) {
  const fp8::Matrix stored = matrix.square ? matrix.Transposed() : matrix;
  const Shape shape = {stored.rows, stored.terms};
  std::vector<double> values = RandomArray({DType::kFloat64, shape}, matrix.rows).ToDoubles();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t row = i / stored.terms, block = i % stored.terms / fp8::kBlock;
    values[i] = std::ldexp(values[i], (row % 3 + row / fp8::kBlock * 2 + block) % 4);
  }
  if (with_infinity) values.back() = INFINITY;
  const Trial trial{fp8::QuantizeCall(stored, fp8::kPlain | fp8::kTransposed),
                    {Array::FromDoubles(shape, values, DType::kBFloat16)}};
  ExpectMatchesReference(backend, trial);
  const std::vector<Array> copies = RunTrial(backend, trial);
  return matrix.square ? std::vector{copies[2], copies[3]} : std::vector{copies[0], copies[1]};
}

}  // namespace

void ExpectFp8MatchesReference(Backend& backend) {
  for (const Attributes& attributes :
       std::vector<Attributes>{{{"mnk", Shape{160, 160, 136}}, {fp8::kWeight, 1}, {"has_bias", 1}},
                               {{"mnk", Shape{133, 24, 260}}, {fp8::kWeight, 0}, {"has_bias", 1}},
                               {{"mnk", Shape{32, 64, 131}}, {"has_addend", 1}, {"wide", 1}}}) {
    const auto [a, b] = fp8::Product(attributes);
    std::vector<Array> inputs = UnevenFactor(backend, a, /*with_infinity=*/!a.square);
    for (const Array& array : UnevenFactor(backend, b, false)) inputs.push_back(array);
    const TensorType last = attributes.Flag("wide") ? TensorType{DType::kFloat32, {a.rows, b.rows}}
                                                    : TensorType{DType::kBFloat16, {b.rows}};
    inputs.push_back(RandomArray(last, 1, -200, 200));
    ExpectMatchesReference(backend, MakeTrial("Fp8MatMul", attributes, inputs));
  }
}

}  // namespace partita
