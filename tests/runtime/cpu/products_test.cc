// Products and convolutions at sizes that cross every boundary of their blocks.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "runtime/cpu/backend.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/arrays.h"
#include "tests/support/samples.h"

namespace partita {
namespace {

void ExpectRightOnAnyThreads(const std::string& op, const Attributes& attributes,
                             const std::vector<Shape>& shapes) {
  std::vector<Array> inputs;
  inputs.reserve(shapes.size());
  for (const Shape& shape : shapes) {
    inputs.push_back(RandomArray({DType::kFloat32, shape}, inputs.size()));
  }
  const Trial trial = MakeTrial(op, attributes, inputs);
  const auto three = MakeCpuBackend(3);
  ExpectMatchesReference(*three, trial);
  EXPECT_TRUE(
      std::ranges::equal(RunTrial(*MakeCpuBackend(1), trial), RunTrial(*three, trial), SameBits))
      << Describe(trial.call);
}

TEST(CpuProductsTest, EveryOrderOfOperandsWithEveryEpilogue) {
  const std::array<std::string, 4> activations = {"", "Relu", "GeluTanh", "GeluTanhGrad"};
  std::mt19937 random(1);
  for (const auto [m, n, k] : std::vector<std::array<int64_t, 3>>{{1603, 19, 9},
                                                                  {301, 7, 531},
                                                                  {5, 1100, 531},
                                                                  {14, 113, 2100},
                                                                  {1, 48, 33},
                                                                  {9, 208, 1300},
                                                                  {263, 270, 20},
                                                                  {16, 576, 1100},
                                                                  {577, 16, 1100}}) {
    for (int round = 0; round < 8; ++round) {
      const bool transpose_a = round % 2 == 1;
      const bool transpose_b = round / 2 % 2 == 1;
      const std::string& activation = activations[round < 4 ? 0 : random() % 4];
      const bool takes_saved = activation == "GeluTanhGrad";
      const bool has_bias = random() % 2 == 0;
      const bool has_addend = !takes_saved && random() % 2 == 0;
      std::vector<Shape> shapes = {transpose_a ? Shape{k, m} : Shape{m, k},
                                   transpose_b ? Shape{n, k} : Shape{k, n}};
      if (has_bias) shapes.push_back({n});
      if (has_addend || takes_saved) shapes.push_back({m, n});
      const std::string equation =
          std::string(transpose_a ? "km," : "mk,") + (transpose_b ? "nk" : "kn") + "->mn";
      ExpectRightOnAnyThreads("FusedMatMul",
                              {{"equation", equation},
                               {"activation", activation},
                               {"has_bias", has_bias},
                               {"has_addend", has_addend},
                               {"keeps_sum", activation == "GeluTanh"}},
                              shapes);
    }
  }
}

// Each case cuts two of m, n and k into uneven pieces. No processor multiplies float16 as it is.
TEST(CpuProductsTest, LargeProductsInSixteenBitsAreWidenedInPieces) {
  const auto backend = MakeCpuBackend(3);
  const auto halves = [](const Shape& shape) {
    return RandomArray({DType::kFloat16, shape}, shape[0]);
  };
  const auto product = [&](const char* equation, const Shape& a, const Shape& b) {
    return MakeTrial("MatMul", {{"equation", equation}}, {halves(a), halves(b)});
  };
  const Attributes adding = {
      {"equation", "km,kn->mn"}, {"activation", ""}, {"has_addend", 1}, {"wide", 1}};
  for (const Trial& trial : {product("mk,nk->mn", {2, 1030}, {3100, 1030}),
                             product("km,kn->mn", {3100, 1030}, {3100, 2}),
                             product("bmk,bkn->bmn", {2, 1030, 2}, {2, 2, 3100}),
                             MakeTrial("FusedMatMul", adding,
                                       {halves({2, 3100}), halves({2, 1030}),
                                        RandomArray({DType::kFloat32, {3100, 1030}}, 1)})}) {
    ExpectMatchesReference(*backend, trial);
    EXPECT_LT(backend->Prepare(trial.call)->WorkspaceBytes(), 3100 * 1030 * 2);
  }
}

TEST(CpuProductsTest, ConvolutionsByWinogradsAlgorithm) {
  struct Case {
    Shape x;
    int64_t outputs;
    Shape before, after;
  };
  for (const auto& [x, outputs, before, after] :
       {Case{{3, 11, 13, 48}, 80, {1, 1}, {1, 1}}, Case{{7, 7, 7, 144}, 144, {1, 1}, {1, 1}},
        Case{{6, 7, 7, 512}, 32, {1, 1}, {1, 1}}, Case{{2, 14, 9, 32}, 32, {0, 3}, {2, 4}},
        Case{{2, 62, 62, 32}, 32, {1, 0}, {0, 2}}}) {
    const Shape w = {outputs, x[3], 3, 3};
    const Shape y = {x[0], x[1] + before[0] + after[0] - 2, x[2] + before[1] + after[1] - 2,
                     outputs};
    const Attributes window = {{"strides", Shape{1, 1}},
                               {"dilations", Shape{1, 1}},
                               {"pads_before", before},
                               {"pads_after", after},
                               {"groups", 1},
                               {"kernel", Shape{3, 3}},
                               {"spatial", Shape{x[1], x[2]}}};
    ExpectRightOnAnyThreads("Conv", window, {x, w});
    ExpectRightOnAnyThreads("ConvGradInput", window, {y, w});
    ExpectRightOnAnyThreads("ConvGradWeight", window, {y, x});
  }
}

}  // namespace
}  // namespace partita
