#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "ops_info/fp8/description.h"
#include "ops_info/fp8/e4m3.h"
#include "ops_info/op_info.h"

namespace partita::fp8 {
namespace {

using testing::ElementsAre;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Table 1 of Micikevicius et al., "FP8 Formats for Deep Learning", and a few between.
TEST(E4m3, HasThePublishedNumbers) {
  for (const auto& [code, number] : {std::pair{0x00, 0.0F},
                                     {0x01, 0x1p-9F},
                                     {0x07, 0.875F * 0x1p-6F},
                                     {0x08, 0x1p-6F},
                                     {0x38, 1.0F},
                                     {0x39, 1.125F},
                                     {0xC4, -3.0F},
                                     {0x78, 256.0F},
                                     {0x7E, 448.0F},
                                     {0xFE, -448.0F}}) {
    EXPECT_EQ(Decode(code), number);
    EXPECT_EQ(Encode(number), code);
  }
  EXPECT_TRUE(std::isnan(Decode(0x7F)) && std::isnan(Decode(0xFF)));
  EXPECT_EQ(Encode(NAN), 0x7F);
  EXPECT_EQ(Encode(-0.0F), 0x80);
}

TEST(E4m3, RoundsToTheNearestWithTiesToEvenAndSaturates) {
  for (int code = 0; code < 0x7E; ++code) {
    const float middle = (Decode(code) + Decode(code + 1)) / 2;
    EXPECT_EQ(Encode(Decode(code)), code);
    EXPECT_EQ(Encode(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(Encode(middle), code + code % 2);
    EXPECT_EQ(Encode(-std::nextafter(middle, kInfinity)), 0x80 + code + 1);
  }
  for (const float large : {449.0F, 464.0F, 480.0F, 1e30F, kInfinity})
    EXPECT_EQ(Encode(large), 0x7E);
}

TEST(E4m3, AScaleIsTheLeastPowerOfTwoThatFits) {
  const auto scale = [](float largest) { return ScaleFor(BitsOf(largest)); };
  EXPECT_EQ(scale(448), 1);
  EXPECT_EQ(scale(450), 2);
  EXPECT_EQ(scale(225), 1);
  EXPECT_EQ(scale(1), 0x1p-8F);
  EXPECT_EQ(scale(std::numeric_limits<float>::max()), 0x1p120F);
  EXPECT_EQ(scale(0) * Decode(1), std::numeric_limits<float>::min());
  EXPECT_TRUE(std::isnan(scale(kInfinity)) && std::isnan(scale(NAN)));
}

std::vector<double> ThereAndBack(const Matrix& matrix, const std::vector<double>& values) {
  const Array x = Array::FromDoubles({matrix.rows, matrix.terms}, values, DType::kBFloat16);
  const std::vector<Array> copy = EvaluateReference(QuantizeCall(matrix, kPlain), {x});
  return EvaluateReference(DequantizeCall(matrix), copy)[0].ToDoubles();
}

TEST(Quantize, ALargeNumberCostsOnlyItsOwnBlockItsSmallOnes) {
  constexpr int64_t kTerms = 130;
  std::vector<double> values(2 * kTerms, 1.1);
  values[0] = 0x1p20;
  const auto some = [&](bool square) {
    const std::vector<double> back = ThereAndBack({2, kTerms, square}, values);
    return std::vector{back[0], back[127], back[128], back[kTerms], back[kTerms + 128]};
  };
  EXPECT_THAT(some(false), ElementsAre(0x1p20, 0, 1.125, 1.125, 1.125));
  EXPECT_THAT(some(true), ElementsAre(0x1p20, 0, 1.125, 0, 1.125));
}

TEST(Quantize, WhatIsNotFiniteStaysSo) {
  EXPECT_THAT(ThereAndBack({2, 1}, {kInfinity, 2}), ElementsAre(testing::IsNan(), 2));
}

}  // namespace
}  // namespace partita::fp8
