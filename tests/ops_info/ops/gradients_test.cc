// Gradients that the registry's samples do not reach: of composite functions, and at kinks.

#include <gmock/gmock.h>

#include <cmath>

#include "ops_info/op_info.h"
#include "ops_info/ops/functions.h"
#include "tests/ops_info/ops/function_checks.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using testing::ElementsAre;

std::vector<Array> RandomArrays(const std::vector<Shape>& shapes, double low = -1) {
  std::vector<Array> arrays;
  for (const Shape& shape : shapes)
    arrays.push_back(RandomArray({DType::kFloat64, shape}, arrays.size(), low));
  return arrays;
}

TEST(CompositeGradients, MatchFiniteDifferences) {
  ExpectGradientsMatchDifferences([](const Values& x) { return LogSoftmax(x[0], 1); },
                                  RandomArrays({{2, 5, 3}}));
  ExpectGradientsMatchDifferences([](const Values& x) { return ReduceMean(x[0], {0, -1}); },
                                  RandomArrays({{2, 5, 3}}));
  ExpectGradientsMatchDifferences([](const Values& x) { return Einsum("iij,jk,lk->li", x); },
                                  RandomArrays({{3, 3, 2}, {2, 4}, {5, 1}}));
  ExpectGradientsMatchDifferences(
      [](const Values& x) {
        return CrossEntropy(x[0], x[0].builder().Constant(Array::FromInts({3}, {4, 1, 0})), 0.2, 1);
      },
      RandomArrays({{3, 5}}));
}

TEST(CompositeGradients, BatchNormAllowsForItsOwnStatistics) {
  // Without the flag, the same gradient flows the long way, through the statistics' operators.
  for (const bool from_batch : {true, false}) {
    ExpectGradientsMatchDifferences(
        [&](const Values& x) {
          return BatchNorm(x[0], x[1], x[2], StatisticsOfBatch(x[0]), 0.01, from_batch);
        },
        RandomArrays({{3, 2, 4}, {2}, {2}}));
  }
}

TEST(CompositeGradients, PowByAConstantNeedsNoLogarithm) {
  for (const double exponent : {0.0, 1.0, 2.0, 3.0, 0.5, -1.5}) {
    const auto power = [&](const Values& x) {
      return Binary("Pow", x[0], ScalarLike(x[0], exponent));
    };
    ExpectGradientsMatchDifferences(power, RandomArrays({{7}}, 0.2));

    GraphBuilder builder;
    const Value x = builder.Input("x", DType::kFloat32, {7});
    InfoOf("Pow").Gradient({{}, {x, ScalarLike(x, exponent)}, {x}, {x}, {true, false}});
    for (const Node& node : builder.graph().nodes) {
      EXPECT_THAT(node.op, testing::AnyOf("Mul", "Div", exponent < 0 ? "Pow" : "Mul")) << exponent;
    }
  }
}

// The gradients of the result's sum, for inputs that are vectors.
std::vector<std::vector<double>> Slopes(const std::vector<std::vector<double>>& vectors,
                                        const Function& function) {
  std::vector<Array> inputs;
  for (const auto& vector : vectors)
    inputs.push_back(Array::FromDoubles({std::ssize(vector)}, vector));
  const Array ones = RandomArray({DType::kFloat64, ResultOf(function, inputs).shape()}, 0, 1, 1);
  std::vector<std::vector<double>> slopes;
  for (const Array& gradient : GradientsOf(function, inputs, ones))
    slopes.push_back(gradient.ToDoubles());
  return slopes;
}

TEST(GradientsAtKinks, TiesShareEvenly) {
  EXPECT_THAT(
      Slopes({{1, 2, 3}, {2, 2, 2}}, [](const Values& x) { return Binary("Max", x[0], x[1]); }),
      ElementsAre(ElementsAre(0, 0.5, 1), ElementsAre(1, 0.5, 0)));
  EXPECT_THAT(Slopes({{1, 2, 1}}, [](const Values& x) { return ReduceMin(x[0], {0}); }),
              ElementsAre(ElementsAre(0.5, 0, 0.5)));
}

TEST(GradientsAtKinks, MaxPoolFavoursTheFirst) {
  const auto pool = [](const Values& x) {
    return MaxPool(Reshape(x[0], {1, 1, 4}), {2}, {{2}, {1}, {0}, {0}});
  };
  EXPECT_THAT(Slopes({{5, 5, -INFINITY, -INFINITY}}, pool), ElementsAre(ElementsAre(1, 0, 1, 0)));
}

TEST(GradientsAtKinks, ZeroGivesNoNaN) {
  EXPECT_THAT(
      Slopes({{0, 0, 0}, {0, 1, 2}}, [](const Values& x) { return Binary("Pow", x[0], x[1]); }),
      ElementsAre(ElementsAre(0, 1, 0), ElementsAre(0, 0, 0)));
  EXPECT_THAT(
      Slopes({{0}}, [](const Values& x) { return Unary("Relu", x[0]) + Unary("Abs", x[0]); }),
      ElementsAre(ElementsAre(0)));
  EXPECT_THAT(Slopes({{3}}, [](const Values& x) { return x[0] * StopGradient(x[0]); }),
              ElementsAre(ElementsAre(3)));
}

TEST(GradientsAtKinks, ScatterMeetsZerosAndTies) {
  const auto scatter = [](const char* reduction) {
    return [=](const Values& x) {
      const Value indices = x[0].builder().Constant(Array::FromInts({4}, {0, 0, 1, 1}));
      return ScatterElements(x[0], indices, x[1], 0, reduction);
    };
  };
  EXPECT_THAT(Slopes({{2, 2}, {0, 3, 0, 0}}, scatter("mul")),
              ElementsAre(ElementsAre(0, 0), ElementsAre(6, 0, 0, 0)));
  EXPECT_THAT(Slopes({{2, 2}, {2, 1, 3, 3}}, scatter("max")),
              ElementsAre(ElementsAre(0.5, 0), ElementsAre(0.5, 0, 0.5, 0.5)));
}

TEST(UnfusedAttention, EqualsAttentionWithItsGradients) {
  std::vector<Array> inputs = RandomArrays({{2, 5, 4, 3}, {2, 6, 2, 3}, {2, 6, 2, 2}, {4, 5, 6}});
  // The first head's second query sees no key, and its third not the first.
  for (int i = 6; i <= 12; ++i) inputs[3].values<double>()[i] = -INFINITY;
  const Array weights = RandomArray({DType::kFloat64, {2, 5, 4, 2}}, 9);
  for (int choice = 0; choice < 8; ++choice) {
    SCOPED_TRACE(choice);
    const bool has_bias = (choice & 1) != 0;
    const auto using_form = [&](auto attention) -> Function {
      return [=](const Values& x) {
        return attention(
            x[0], x[1], x[2],
            {0.7, (choice & 2) != 0, has_bias ? x[3] : Value(), (choice & 4) != 0 ? 0.4 : 0, 11});
      };
    };
    const Array fused = ResultOf(using_form(Attention), inputs);
    EXPECT_TRUE(ArraysNear(ResultOf(using_form(UnfusedAttention), inputs), fused, 1e-12));
    if (has_bias) {
      EXPECT_EQ(fused.values<double>()[8], 0);
    }
    const std::vector<Array> expected = GradientsOf(using_form(Attention), inputs, weights);
    const std::vector<Array> gradients = GradientsOf(using_form(UnfusedAttention), inputs, weights);
    for (size_t i = 0; i < gradients.size(); ++i) {
      EXPECT_TRUE(ArraysNear(gradients[i], expected[i], 1e-12)) << "input " << i;
      EXPECT_THAT(expected[i].ToDoubles(), testing::Each(testing::Not(testing::IsNan())));
    }
  }
}

TEST(UnfusedAttention, EqualsAttentionWithWindowsDocumentsCapsAndSinks) {
  const std::vector<Array> inputs =
      RandomArrays({{2, 6, 4, 3}, {2, 6, 2, 3}, {2, 6, 2, 2}, {4, 6, 6}, {4}});
  const Array starts = Array::FromInts({2, 6}, {0, 0, 0, 0, 4, 4, 0, 1, 1, 1, 1, 1});
  const Array weights = RandomArray({DType::kFloat64, {2, 6, 4, 2}}, 9);
  for (int choice = 0; choice < 32; ++choice) {
    SCOPED_TRACE(choice);
    const auto has = [=](int bit) { return (choice >> bit & 1) != 0; };
    const auto using_form = [&](auto attention) -> Function {
      return [=](const Values& x) {
        return attention(x[0], x[1], x[2],
                         {.scale = 0.7,
                          .causal = true,
                          .bias = has(0) ? x[3] : Value(),
                          .dropout = has(0) ? 0.4 : 0,
                          .window = has(1) ? 3 : 0,
                          .document_starts = has(2) ? x[0].builder().Constant(starts) : Value(),
                          .cap = has(3) ? 0.5 : 0,
                          .sinks = has(4) ? x[4] : Value()});
      };
    };
    EXPECT_TRUE(ArraysNear(ResultOf(using_form(UnfusedAttention), inputs),
                           ResultOf(using_form(Attention), inputs), 1e-12));
    const std::vector<Array> expected = GradientsOf(using_form(Attention), inputs, weights);
    const std::vector<Array> gradients = GradientsOf(using_form(UnfusedAttention), inputs, weights);
    for (size_t i = 0; i < gradients.size(); ++i) {
      EXPECT_TRUE(ArraysNear(gradients[i], expected[i], 1e-12)) << "input " << i;
    }
  }
}

TEST(Attention, GivesEachDocumentWhatItWouldGetAlone) {
  const std::vector<Array> inputs = RandomArrays({{1, 7, 2, 3}, {1, 7, 1, 3}, {1, 7, 1, 2}});
  const Function packed = [](const Values& x) {
    const Value starts = x[0].builder().Constant(Array::FromInts({1, 7}, {0, 0, 0, 3, 3, 3, 3}));
    return Attention(x[0], x[1], x[2], {.causal = true, .document_starts = starts});
  };
  const Function apart = [](const Values& x) {
    const auto alone = [&](int64_t first, int64_t count) {
      const auto part = [&](int i) { return Slice(x[i], 1, first, count); };
      return Attention(part(0), part(1), part(2), {.causal = true});
    };
    return Concat({alone(0, 3), alone(3, 4)}, 1);
  };
  EXPECT_TRUE(ArraysNear(ResultOf(packed, inputs), ResultOf(apart, inputs), 1e-12));
}

}  // namespace
}  // namespace partita
