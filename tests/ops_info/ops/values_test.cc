// The references against values from outside: PyTorch 2's in float64, or worked out on paper.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "ops_info/ops/functions.h"
#include "ops_info/ops/scalar_functions.h"
#include "ops_info/ops/scans.h"
#include "tests/ops_info/ops/function_checks.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::IsNan;

// With element i of input n set to sin(1.7 i + n), the result has `size` elements y[i], and the
// sum of y[i] cos(0.9 i) is `digest`.
testing::AssertionResult Gives(int64_t size, double digest, const std::vector<Shape>& shapes,
                               const Function& function) {
  std::vector<Array> inputs;
  for (const Shape& shape : shapes) {
    std::vector<double> values(NumElements(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(1.7 * i + inputs.size());
    inputs.push_back(Array::FromDoubles(shape, values));
  }
  const std::vector<double> y = ResultOf(function, inputs).ToDoubles();
  double sum = 0;
  for (size_t i = 0; i < y.size(); ++i) sum += y[i] * std::cos(0.9 * i);
  if (std::ssize(y) == size && std::abs(sum - digest) < 1e-10) return testing::AssertionSuccess();
  return testing::AssertionFailure() << y.size() << " elements have the digest " << sum;
}

TEST(PyTorchValues, Activations) {
  const std::vector<std::pair<std::string, double>> digests = {
      {"Relu", 1.583048745981}, {"Sigmoid", 0.812432164129}, {"Tanh", -0.320674763135},
      {"Erf", -0.401255307848}, {"Gelu", 1.631236715901},    {"GeluTanh", 1.631580101612},
      {"Silu", 1.476601522301}, {"Softplus", 2.227290608428}};
  for (const auto& [op, digest] : digests) {
    EXPECT_TRUE(Gives(9, digest, {{9}}, [&](const Values& x) { return Unary(op, x[0] * 3); }))
        << op;
  }
}

// From transformers' functions for Qwen3-Next, Kimi Linear, Mamba-2 and Mamba.
TEST(PyTorchValues, Scans) {
  const auto delta_rule = [](const Values& x) {
    return LinearAttention(x[0] * 0.5, x[1], x[2], {x[3] - 1, x[4], /*delta=*/true});
  };
  const Shape keys = {2, 7, 2, 4};
  EXPECT_TRUE(
      Gives(168, 0.837421618471, {keys, keys, {2, 7, 4, 3}, {2, 7, 4, 1}, {2, 7, 4}}, delta_rule));
  EXPECT_TRUE(Gives(84, 1.702521745327, {keys, keys, {2, 7, 2, 3}, keys, {2, 7, 2}}, delta_rule));
  EXPECT_TRUE(Gives(168, 1.934673123995, {{2, 7, 4, 3}, {2, 7, 4}, {4}, {2, 7, 2, 5}, {2, 7, 2, 5}},
                    [](const Values& x) {
                      const Value steps = x[1] + 1;
                      const Value logs = Reshape(steps * (x[2] - 1), {2, 7, 4, 1});
                      return LinearAttention(x[4], x[3], x[0], {logs, steps});
                    }));
  EXPECT_TRUE(Gives(42, 2.400656910457, {{2, 7, 3}, {2, 7, 3}, {3, 4}, {2, 7, 4}, {2, 7, 4}},
                    [](const Values& x) {
                      return SelectiveScan(x[0] * (x[1] + 1), x[1] + 1, x[2] - 1, x[3], x[4]);
                    }));
  EXPECT_TRUE(Gives(54, -1.098958476122, {{2, 9, 3}, {3, 4}},
                    [](const Values& x) { return CausalConv(x[0], x[1], /*dilation=*/2); }));
}

TEST(Scans, APackedRowGivesWhatItsDocumentsGiveAlone) {
  using Scan = std::function<Value(Value x, Value weight, Value starts)>;
  const Scan scans[] = {
      [](Value x, Value weight, Value starts) { return CausalConv(x, weight, 1, starts); },
      [](Value x, Value weight, Value starts) {
        return SelectiveScan(x, x + 1, weight - 1, x, x, starts);
      },
      [](Value x, Value weight, Value starts) {
        const Value heads = Reshape(x, {1, x.dim(1), 1, 3});
        const Value rates = Slice(x, 2, 0, 1);
        return Reshape(LinearAttention(heads, heads, heads, {heads - 1, rates, true, starts}),
                       x.shape());
      }};
  for (const Scan& scan : scans) {
    EXPECT_TRUE(Gives(24, 0, {{1, 8, 3}, {3, 3}}, [&](const Values& x) {
      Values alone = Split(x[0], 1, {3, 1, 4});
      for (Value& document : alone) document = scan(document, x[1], {});
      const Array starts = Array::FromInts({1, 8}, {0, 0, 0, 3, 4, 4, 4, 4});
      return Unary("Abs", scan(x[0], x[1], x[0].builder().Constant(starts)) - Concat(alone, 1));
    }));
  }
}

TEST(PyTorchValues, Windows) {
  EXPECT_TRUE(Gives(108, -1.710082405099, {{2, 4, 5, 4}, {6, 2, 3, 2}}, [](const Values& x) {
    return Conv(x[0], x[1], {{2, 1}, {1, 2}, {1, 0}, {2, 1}});
  }));
  EXPECT_TRUE(Gives(120, -0.191209058955, {{2, 4, 5}, {4, 3, 3}}, [](const Values& x) {
    return ConvTranspose(x[0], x[1], {{2}, {1}, {1}, {1}}, 2, {10});
  }));
  EXPECT_TRUE(Gives(36, 1.185285322658, {{2, 2, 6, 5}}, [](const Values& x) {
    return MaxPool(x[0], {3, 3}, {{2, 2}, {1, 1}, {1, 1}, {1, 1}});
  }));
  EXPECT_TRUE(Gives(240, -0.370550096374, {{1, 2, 4, 3, 5}}, [](const Values& x) {
    return SumPool(x[0], {2, 2, 2}, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}});
  }));
}

TEST(PyTorchValues, Normalizations) {
  EXPECT_TRUE(Gives(15, -0.832863697273, {{3, 5}, {5}, {5}},
                    [](const Values& x) { return LayerNorm(x[0], x[1], x[2], 0.1); }));
  EXPECT_TRUE(Gives(15, -0.419816757283, {{3, 5}, {5}},
                    [](const Values& x) { return RmsNorm(x[0], x[1], 0.1); }));
  EXPECT_TRUE(Gives(24, -3.286709304542, {{3, 2, 4}, {2}, {2}}, [](const Values& x) {
    return BatchNorm(x[0], x[1], x[2], StatisticsOfBatch(x[0]), 0.1, true);
  }));
  EXPECT_TRUE(
      Gives(24, 0.319042355905, {{2, 3, 4}}, [](const Values& x) { return Softmax(x[0], 1); }));
  EXPECT_TRUE(Gives(24, -2.113685656862, {{2, 3, 4}},
                    [](const Values& x) { return LogSoftmax(x[0] + 1000, -2); }));
}

TEST(PyTorchValues, TransformerLayers) {
  EXPECT_TRUE(Gives(
      72, 1.164561971230, {{2, 3, 4, 5}, {2, 4, 2, 5}, {2, 4, 2, 3}},
      [](const Values& x) { return Attention(x[0], x[1], x[2], {.scale = 0.6, .causal = true}); }));
  EXPECT_TRUE(Gives(24, -0.288349731463, {{2, 3, 4}, {1, 3, 4}, {1, 3, 4}},
                    [](const Values& x) { return Rotary(x[0], x[1], x[2]); }));
  EXPECT_TRUE(Gives(4, -1.385602704182, {{4, 5}}, [](const Values& x) {
    return CrossEntropy(x[0], x[0].builder().Constant(Array::FromInts({4}, {4, -100, 0, 2})), 0.1);
  }));
}

TEST(PyTorchValues, Products) {
  const auto matmul = [](const Values& x) { return MatMul(x[0], x[1]); };
  EXPECT_TRUE(Gives(60, -1.623140753319, {{2, 1, 3, 4}, {5, 4, 2}}, matmul));
  EXPECT_TRUE(Gives(6, -1.089568069968, {{2, 3, 4}, {4}}, matmul));
  EXPECT_TRUE(Gives(6, 1.273979735865, {{4}, {2, 4, 3}}, matmul));
  const auto einsum = [](const char* equation) {
    return [=](const Values& x) { return Einsum(equation, x); };
  };
  EXPECT_TRUE(Gives(12, -3.061397621557, {{2, 3, 4}}, einsum("ijk->kj")));
  EXPECT_TRUE(Gives(6, 1.659148898273, {{3, 2, 3}}, einsum("iji->ji")));
  EXPECT_TRUE(Gives(1, 0.107350670764, {{3, 3, 3}}, einsum("iii->")));
  EXPECT_TRUE(Gives(10, 5.124254769269, {{2, 3}, {3, 4}, {4, 5}}, einsum("ij, jk, kl -> li")));
  EXPECT_TRUE(Gives(12, -1.241662353421, {{2, 3}, {4}}, einsum("ij,k->kj")));
  EXPECT_TRUE(Gives(16, -2.273698531570, {{1, 2, 3}, {4, 3, 2}}, einsum("bij,bjk->bik")));
  EXPECT_TRUE(Gives(4, -0.352637285324, {{2, 1}, {3, 2}}, einsum("ij,jk->ik")));
}

TEST(ScalarFunctions, IntegersNeverTrap) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  EXPECT_EQ(scalar::Div<int64_t>(-7, 2), -3);
  EXPECT_EQ(scalar::Div<int64_t>(7, 0), 0);
  EXPECT_EQ(scalar::Div<int64_t>(kLowest, -1), kLowest);
  EXPECT_EQ(scalar::Mod<int64_t>(kLowest, -1), 0);
  EXPECT_EQ(scalar::Mod<int64_t>(7, 0), 0);
  EXPECT_EQ(scalar::Pow<int64_t>(3, 39), 4052555153018976267);
  EXPECT_EQ(scalar::Pow<int64_t>(2, -1), 0);
  EXPECT_EQ(scalar::Pow<int64_t>(-1, -3), -1);
}

TEST(ScalarFunctions, SignsRoundingAndExtremes) {
  EXPECT_EQ(scalar::Mod(-7.0, 3.0), 2);
  EXPECT_EQ(scalar::Mod(7.0, -3.0), -2);
  EXPECT_EQ(scalar::FMod(-7.0, 3.0), -1);
  EXPECT_EQ(scalar::Round(2.5), 2);
  EXPECT_EQ(scalar::Round(-3.5), -4);
  EXPECT_EQ(scalar::Softplus(1000.0F), 1000);
  EXPECT_EQ(scalar::Sigmoid(-1000.0F), 0);
  EXPECT_THAT((std::vector{scalar::Max(NAN, 1.0F), scalar::Max(1.0F, NAN), scalar::Min(NAN, 1.0F),
                           scalar::Min(1.0F, NAN), scalar::Relu(NAN)}),
              testing::Each(IsNan()));
}

// The result of `function` on the vectors x[0] = `values` and x[1] = `indices`.
std::vector<double> OnVector(const std::vector<double>& values, const Function& function,
                             const std::vector<int64_t>& indices = {}) {
  return ResultOf(function, {Array::FromDoubles({std::ssize(values)}, values),
                             Array::FromInts({std::ssize(indices)}, indices)})
      .ToDoubles();
}

TEST(PaperValues, Movement) {
  EXPECT_THAT(OnVector({0, 1, 2, 3, 4}, [](const Values& x) { return Slice(x[0], 0, 4, 2, -3); }),
              ElementsAre(4, 1));
  EXPECT_THAT(OnVector({7, 8}, [](const Values& x) { return Unslice(x[0], 0, 3, 5, -2); }),
              ElementsAre(0, 8, 0, 7, 0));
  EXPECT_THAT(OnVector({1, 2, 3},
                       [](const Values& x) {
                         const Values parts = Split(x[0], 0, {1, 2});
                         return Concat({parts[1], parts[0]}, 0);
                       }),
              ElementsAre(2, 3, 1));
}

TEST(PaperValues, Indexing) {
  const std::vector<int64_t> indices = {-1, 0, 3, -4, 0};
  EXPECT_THAT(OnVector(
                  {5, 6, 7}, [](const Values& x) { return Gather(x[0], x[1], 0); }, indices),
              ElementsAre(7, 5, 0, 0, 5));
  EXPECT_THAT(
      OnVector(
          {5, 6, 7}, [](const Values& x) { return GatherElements(x[0], x[1], 0); }, indices),
      ElementsAre(7, 5, 0, 0, 5));
  const auto scattered = [&](const char* reduction) {
    return OnVector(
        {1, 9, 3, 4, 5},
        [&](const Values& x) {
          return ScatterElements(Full(x[0].builder(), {3}, 2, DType::kFloat64), x[1], x[0], 0,
                                 reduction);
        },
        indices);
  };
  EXPECT_THAT(scattered("none"), ElementsAre(5, 2, 1));
  EXPECT_THAT(scattered("add"), ElementsAre(16, 2, 3));
  EXPECT_THAT(scattered("mul"), ElementsAre(90, 2, 2));
  EXPECT_THAT(scattered("max"), ElementsAre(9, 2, 2));
  EXPECT_THAT(scattered("min"), ElementsAre(2, 2, 1));
}

TEST(PaperValues, ScansAndReductions) {
  EXPECT_THAT(OnVector({1, 2, 4}, [](const Values& x) { return CumSum(x[0], 0); }),
              ElementsAre(1, 3, 7));
  EXPECT_THAT(OnVector({1, 2, 4}, [](const Values& x) { return CumSum(x[0], 0, true, true); }),
              ElementsAre(6, 4, 0));
  EXPECT_THAT(OnVector({1, 3, NAN, 3}, [](const Values& x) { return TopIndices(x[0], 0, 3); }),
              ElementsAre(2, 1, 3));
  EXPECT_THAT(
      OnVector({3, 1, NAN, 1}, [](const Values& x) { return TopIndices(x[0], 0, 3, false); }),
      ElementsAre(1, 3, 0));
  EXPECT_THAT(OnVector({1, NAN, 2}, [](const Values& x) { return ReduceMax(x[0], {0}); }),
              ElementsAre(IsNan()));
  EXPECT_THAT(OnVector({0.5, 0, -1.5}, [](const Values& x) { return Cast(x[0], DType::kBool); }),
              ElementsAre(1, 0, 1));
}

TEST(PaperValues, AMeanInFloat16OutlivesItsSum) {
  EXPECT_THAT(
      OnVector({60000, 60000},
               [](const Values& x) { return ReduceMean(Cast(x[0], DType::kFloat16), {0}); }),
      ElementsAre(60000));
}

TEST(PaperValues, AMaskedClassDoesNotSpoilTheLoss) {
  const auto loss = [](const Values& x) { return CrossEntropy(Reshape(x[0], {1, 3}), x[1]); };
  EXPECT_THAT(OnVector({900, -INFINITY, 900}, loss, {2}), ElementsAre(std::log(2)));
}

}  // namespace
}  // namespace partita
