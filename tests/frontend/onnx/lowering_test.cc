#include <cmath>
#include <fstream>
#include <iterator>

#include "frontend/onnx/lower_graph.h"
#include "tests/frontend/onnx/fixture.h"

namespace partita {
namespace {

using testing::Contains;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using testing::Not;
using testing::Pointwise;

// `nodes` compute y from x, which holds `input`, and from `constants`.
struct Example {
  std::string constants;
  std::string nodes;
  Shape shape;
  std::vector<double> input;
  std::vector<double> output;
};

// clang-format off
const Example kExamples[] = {
    {"", "y = Elu<alpha = 2.0>(x)", {2}, {-1, 100}, {2 * (std::exp(-1.0) - 1), 100}},
    {"", "y = Mish(x)", {1}, {1}, {std::tanh(std::log1p(std::exp(1.0)))}},
    {"", "y = HardSwish(x)", {3}, {-4, 1.5, 4}, {0, 1.125, 4}},
    {"float[2] s = {0.5, 2}", "y = PRelu(x, s)", {2, 2}, {-2, -2, 3, 0}, {-1, -4, 3, 0}},
    {"", "n = Neg(x) y = Mean(x, x, n)", {1}, {6}, {2}},
    {"float lo = {0}, float hi = {6}", "y = Clip(x, lo, hi)", {3}, {-1, 2, 7}, {0, 2, 6}},
    {"int64[1] a = {1}", "y = ReduceProd(x, a)", {2, 3}, {2, 3, 4, 0, 5, -1}, {24, 0}},
    {"", "y = ReduceL2(x)", {2}, {3, 4}, {5}},
    {"", "y = ReduceLogSumExp(x)", {2}, {500, 500}, {500 + std::log(2.0)}},
    {"", "y = ArgMin<select_last_index = 1>(x)", {4}, {1, 0, 0, 2}, {2}},
    {"int64[1] k = {2}", "y, i = TopK(x, k)", {4}, {1, 7, 3, 5}, {7, 5}},
    {"", R"(y = Einsum<equation = "...ii">(x))", {1, 2, 2}, {1, 2, 3, 4}, {5}},
    {"float[2] c = {10, 20}", "y = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(x, x, c)",
     {2, 1}, {1, 2}, {7, 14, 9, 18}},
    {"int64[1] s = {-6}, int64[1] e = {9223372036854775807}", "y = Slice(x, s, e)",
     {8}, {0, 1, 2, 3, 4, 5, 6, 7}, {2, 3, 4, 5, 6, 7}},
    {"int64[1] s = {-1}, int64[1] e = {-9223372036854775807}, int64[1] a = {0}",
     "y = Slice(x, s, e, a, s)", {3}, {0, 1, 2}, {2, 1, 0}},
    {"int64[1] z = {0}", "e = Slice(x, z, z) n = Neg(e) y = Concat<axis = 0>(n, x)",
     {2}, {1, 2}, {1, 2}},
    {"int64[2] p = {2, -1}", R"(y = Pad<mode = "reflect">(x, p))", {4}, {1, 2, 3, 4}, {3, 2, 1, 2, 3}},
    {"int64[2] p = {1, 1}, float v = {9}", "y = Pad(x, p, v)", {1}, {1}, {9, 1, 9}},
    {"int64[2] r = {2, 2}", "y = Tile(x, r)", {1, 2}, {1, 2}, {1, 2, 1, 2, 1, 2, 1, 2}},
    {"", "y = Trilu<upper = 0>(x)", {2, 2}, {1, 2, 3, 4}, {1, 0, 3, 4}},
    {"", R"(y = DepthToSpace<blocksize = 2, mode = "CRD">(x))",
     {1, 4, 1, 2}, {0, 1, 2, 3, 4, 5, 6, 7}, {0, 2, 1, 3, 4, 6, 5, 7}},
    {"int64[2, 2] i = {1, -1, 0, 0}", "y = GatherND(x, i)", {2, 2}, {1, 2, 3, 4}, {4, 1}},
    {"int64[2, 1] i = {1, 1}, float[2, 2] u = {1, 2, 3, 4}",
     R"(y = ScatterND<reduction = "add">(x, i, u))", {2, 2}, {5, 5, 5, 5}, {5, 5, 9, 11}},
    {"int64 d = {3}, float[2] v = {1, 5}", "y = OneHot(x, d, v)", {2}, {0, -1}, {5, 1, 1, 1, 1, 5}},
    {"int64 i = {-1}", "s = SplitToSequence<keepdims = 0>(x) y = SequenceAt(s, i)",
     {2, 2}, {1, 2, 3, 4}, {3, 4}},
    {"", "n = Neg(x) s = SequenceConstruct(x, n) y = ConcatFromSequence<axis = 1, new_axis = 1>(s)",
     {2}, {1, 2}, {1, -1, 2, -2}},
    {"int64 two = {2}", R"(n = Size(x) c = Equal(n, two)
        y = If(c) <then_branch = t () => (float[] a) { a = Neg(x) },
                   else_branch = e () => (float[] b) { b = Abs(x) }>)", {2}, {1, -2}, {-1, 2}},
    {"int64 n = {3}", R"(last, y = Loop(n, "", x) <body = b (int64 i, bool go, float[1] a)
        => (bool on, float[1] sum, float[1] seen) { on = Identity(go) sum = Add(a, x) seen = Neg(a) }>)",
     {1}, {2}, {-2, -4, -6}},
    {"", "y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)",
     {1, 1, 3}, {1, 3, 8}, {2, 8}},
    {"", "y = AveragePool<kernel_shape = [2], pads = [1, 0], count_include_pad = 1>(x)",
     {1, 1, 2}, {2, 4}, {1, 3}},
    {"", "m, y = MaxPool<kernel_shape = [2]>(x)", {1, 2, 3}, {1, 3, 2, 6, 5, 7}, {1, 1, 3, 5}},
    {"", "y = GlobalMaxPool(x)", {1, 2, 2}, {1, 3, 6, 5}, {3, 6}},
    {"float[1, 1, 2] w = {1, 10}, float[1] b = {0.5}", R"(y = Conv<auto_pad = "SAME_UPPER">(x, w, b))",
     {1, 1, 2}, {1, 2}, {21.5, 2.5}},
    {"float[1, 1, 2] w = {1, 10}", "y = ConvTranspose<strides = [2], output_padding = [1]>(x, w)",
     {1, 1, 2}, {1, 2}, {1, 10, 2, 20, 0}},
    {"float[2] s = {1, 2}", R"(y = Resize(x, "", s))", {1, 2}, {1, 2}, {1, 1, 2, 2}},
    {"int64[2] n = {1, 2}", R"(y = Resize(x, "", "", n))", {1, 5}, {1, 2, 3, 4, 5}, {2, 4}},
    {"float[2] s = {1, 2}", R"(y = Resize<mode = "linear">(x, "", s))", {1, 2}, {0, 4}, {0, 1, 3, 4}},
    {"int64[2] n = {1, 3}",
     R"(y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", n))",
     {1, 2}, {0, 4}, {0, 2, 4}},
    {"float[2] s = {1, 3}, float[2] b = {0, 1}",
     "y = GroupNormalization<num_groups = 1, epsilon = 0.0>(x, s, b)", {1, 2, 1}, {2, 6}, {-1, 4}},
    {"int64[2] l = {1, -100}", "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, l)",
     {2, 2}, {3, 3, 0, 9}, {std::log(2.0)}},
    {"int64[2] l = {1, 0}, float[2] w = {1, 3}", "y = NegativeLogLikelihoodLoss(x, l, w)",
     {2, 2}, {0, -2, -6, 0}, {3}},
    {"float[1, 2, 1] v = {2, 4}",
     "y = Attention<is_causal = 1, q_num_heads = 1, kv_num_heads = 1>(x, x, v)",
     {1, 2, 1}, {1, 1}, {2, 3}},
    {"float[1, 1, 2] c = {0, 1}, float[1, 1, 2] s = {1, 0}",
     "y = RotaryEmbedding<interleaved = 1>(x, c, s)", {1, 1, 1, 4}, {1, 2, 3, 4}, {-2, 1, 3, 4}},
};
// clang-format on

using LoweringTest = OnnxTest;

TEST_F(LoweringTest, OperatorsGiveTheValuesWorkedOutOnPaper) {
  for (const Example& example : kExamples) {
    SCOPED_TRACE(example.nodes);
    const std::string constants = example.constants.empty() ? "" : "<" + example.constants + ">";
    const std::string text = fmt::format("g (float{} x) => (float[] y) {} {{ {} }}",
                                         ToString(example.shape), constants, example.nodes);
    const Model model = Load(ParseModel(text, 23));
    EXPECT_THAT(FirstOutput(model, {{"x", Floats(example.shape, example.input)}}),
                Pointwise(DoubleNear(1e-4), example.output));
  }
}

TEST_F(LoweringTest, IndexingAMaskByItsOwnPositionsIsAReshape) {
  const char* text = R"(
    g (int64[batch, seq] mask) => (int64[] y)
      <int64 zero = {0}, int64 one = {1}, int64[3] row_axes = {1, 2, 3}, int64[3] key_axes = {0, 1, 3}> {
      shape = Shape(mask)
      rows = Gather(shape, zero)
      keys = Gather(shape, one)
      row_range = Range(zero, rows, one)
      key_range = Range(zero, keys, one)
      row = Unsqueeze(row_range, row_axes)
      key = Unsqueeze(key_range, key_axes)
      both = Max(row, key)
      full = Shape(both)
      all_rows = Expand(row, full)
      all_keys = Expand(key, full)
      pairs = Concat<axis = -1>(all_rows, all_keys)
      y = GatherND(mask, pairs)
    })";
  for (const int64_t size : {3, 50'000}) {
    const Model model = Load(text, {.batch = size, .sequence = size + 1});
    EXPECT_EQ(CountOps(model.graph), (OpCounts{{"Reshape", 1}})) << ToString(model.graph);
  }
}

TEST_F(LoweringTest, PickingFromEachRowDoesNotGatherAcrossRows) {
  const Model model = Load(R"(
    g (float[2, 3] x, int64[2, 1] at) => (float[] y) <int64[2, 1] rows = {0, 1}> {
      pairs = Concat<axis = 1>(rows, at)
      y = GatherND(x, pairs)
    })");
  EXPECT_THAT(CountOps(model.graph), Not(Contains(Key("Gather"))));
  EXPECT_THAT(FirstOutput(model, {{"x", Floats({2, 3}, {1, 2, 3, 4, 5, 6})},
                                  {"at", Array::FromInts({2, 1}, {-1, 1})}}),
              ElementsAre(3, 5));
}

TEST_F(LoweringTest, AKeyValueCacheIsRefused) {
  const onnx::ModelProto proto = ParseModel(
      R"(g (float[1, 1, 2, 2] x) => (float[] y) { y = Attention(x, x, x, "", x, x) })", 23);
  EXPECT_THAT([&] { Load(proto); }, IsRefusedWith("Attention", "use_cache=False"));
}

TEST_F(LoweringTest, AnEndlessLoopIsRefused) {
  const char* text = R"(
    g (float[1] x) => (float[] y) <bool yes = {1}> {
      y = Loop("", yes, x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] same) {
        on = Identity(go)
        same = Identity(a)
      }>
    })";
  EXPECT_THAT([&] { Load(text); }, IsRefusedWith("Loop", "limit of 10000 iterations"));
}

TEST_F(LoweringTest, TheManualListsEveryOperator) {
  std::ifstream file("docs/onnx.md");
  const std::string manual(std::istreambuf_iterator<char>(file), {});
  ASSERT_THAT(manual, HasSubstr("## Operators"));
  for (const std::string& op : frontend::SupportedOnnxOps()) {
    const auto has = [&](const char* after) {
      return manual.find(" " + op + after) != manual.npos;
    };
    EXPECT_TRUE(has(",") || has(" |")) << op;
  }
}

}  // namespace
}  // namespace partita
