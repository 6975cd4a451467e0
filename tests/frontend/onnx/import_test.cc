#include <set>

#include "tests/frontend/onnx/fixture.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::IsSupersetOf;

using ImportTest = OnnxTest;

constexpr const char* kLinear = R"(
  g (float[batch, seq, 2] x) => (float[] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
    y = MatMul(x, w)
  })";

std::vector<std::string> NodeNames(const Model& model) {
  std::vector<std::string> names;
  names.reserve(model.graph.nodes.size());
  for (const Node& node : model.graph.nodes) names.push_back(node.name);
  return names;
}

TEST_F(ImportTest, OptionsSettleOpenDimensions) {
  const Model model = Load(kLinear, {.batch = 5, .sequence = 7});
  const Tensor& output = model.graph.tensors[model.graph.outputs[0]];
  EXPECT_EQ(output.name, "y");
  EXPECT_EQ(output.shape, (Shape{5, 7, 3}));
  EXPECT_THAT([&] { Load(kLinear, {.batch = 5}); },
              IsRefusedWith("model.onnx", "'seq'", "`seq=N`"));
  EXPECT_THAT([&] { Load("g (float[8, 2] x) => (float[] y) { y = Relu(x) }", {.batch = 4}); },
              IsRefusedWith("fixed at 8", "not 4"));
}

TEST_F(ImportTest, TheFingerprintFollowsTheArchitectureAlone) {
  onnx::ModelProto proto = ParseModel(kLinear);
  const std::string fingerprint = Load(proto, {.batch = 2, .sequence = 3}).fingerprint;
  proto.mutable_graph()->mutable_initializer(0)->set_float_data(0, 9);
  EXPECT_EQ(Load(proto, {.batch = 4, .sequence = 3}).fingerprint, fingerprint);
  proto.mutable_graph()->mutable_node(0)->set_op_type("Mul");
  proto.mutable_graph()->mutable_node(0)->set_input(1, "x");
  EXPECT_NE(Load(proto, {.batch = 2, .sequence = 3}).fingerprint, fingerprint);
}

TEST_F(ImportTest, FilesThatAreNotModelsAreNamed) {
  const auto loading = [&](std::string_view bytes) {
    return
        [path = scratch_.Write("bad.onnx", bytes)] { LoadOnnx(path, {.batch = 1, .sequence = 1}); };
  };
  EXPECT_THAT(loading(""), IsRefusedWith("bad.onnx", "empty"));
  EXPECT_THAT(loading("version https://git-lfs.github.com/spec/v1\n"),
              IsRefusedWith("git lfs pull"));
  EXPECT_THAT(loading("\x1f\x8b\x08"), IsRefusedWith("bad.onnx", "gunzip"));
  onnx::ModelProto proto = ParseModel(kLinear);
  AddCountingTensor(proto, "large", {300});
  proto.mutable_opset_import()->RemoveLast();
  const std::string whole = proto.SerializeAsString();
  for (size_t size = 1; size < whole.size(); size += 7) {
    EXPECT_THAT(loading(whole.substr(0, size)), IsRefusedWith("bad.onnx", "cut short")) << size;
  }
}

TEST_F(ImportTest, AllUnknownOperatorsComeInOneMessage) {
  const char* text = R"(
    g (float[batch, 2] x) => (float[] y) {
      a = Det(x)
      unread = Sinh(x)
      b = local.Fancy(a)
      y = Atanh(b)
    })";
  EXPECT_THAT([&] { Load(text); }, IsRefusedWith("model.onnx", ": Atanh, Det, local.Fancy;"));
}

TEST_F(ImportTest, OldOpsetsWorkWhereTheOperatorIsUnderstood) {
  const Model model = Load(ParseModel(R"(
    g (float[1, 2] x) => (float[] y) {
      wide = Unsqueeze<axes = [2]>(x)
      y = Softmax(wide)
    })",
                                      11));
  EXPECT_EQ(FirstOutput(model, {{"x", Floats({1, 2}, {3, 3})}}), (std::vector{0.5, 0.5}));
  const char* clip = "g (float[1] x) => (float[] y) { y = Clip<min = 0.0>(x) }";
  EXPECT_THAT([&] { Load(ParseModel(clip, 9)); }, IsRefusedWith("opset 9", "Clip"));
  EXPECT_THAT([&] { Load(ParseModel(clip, 13)); }, IsRefusedWith("Clip", "min"));
  EXPECT_THAT([&] { Load(ParseModel(clip, 999)); }, IsRefusedWith("opset 999"));
}

TEST_F(ImportTest, FunctionsAreInlinedUnlessRecursive) {
  const auto with_body = [](const std::string& body) {
    return R"(
      g (float[1, 2] x) => (float[] y) { h = local.Twice(x)  y = local.Twice(h) }
      <domain: "local", opset_import: ["": 20, "local": 1]>
      Twice (a) => (b) { b = )" +
           body + "}";
  };
  EXPECT_THAT(FirstOutput(Load(with_body("Add(a, a)")), {{"x", Floats({1, 2}, {1, 2})}}),
              ElementsAre(4, 8));
  EXPECT_THAT([&] { Load(with_body("local.Twice(a)")); }, IsRefusedWith("recursive"));
}

TEST_F(ImportTest, FunctionsThatWouldMakeTooManyNodesAreRefused) {
  std::string text = "g (float[1] x) => (float[] y) { y = local.F0(x) }";
  for (int i = 0; i < 40; ++i) {
    text += fmt::format(R"(<domain: "local", opset_import: ["local": 1]>
        F{0} (a) => (c) {{ b = local.F{1}(a)  c = local.F{1}(b) }})",
                        i, i + 1);
  }
  EXPECT_THAT([&] { Load(text); }, IsRefusedWith("limit of 1000000 nodes"));
}

TEST_F(ImportTest, BadGraphsAreRefusedAtTheNode) {
  const auto loading = [&](const std::string& nodes) {
    return [=, this] {
      Load(R"(g (float[2, 3] x, int64[2] n) => (float[] y)
              <int64[2] huge = {4000000000, 4000000000}, int64[3] wide = {1000000000, 1, 1},
               int64[4] wider = {1000000000, 1, 1, 1}, int64 three = {3}> {)" +
           nodes + "}");
    };
  };
  EXPECT_THAT(loading("[fc] y = MatMul(x, x)"), IsRefusedWith("model.onnx", "'fc'", "[2,3]"));
  EXPECT_THAT(loading("y = Reshape(x, n)"), IsRefusedWith("'n'", "static shapes"));
  EXPECT_THAT(loading("y = ConstantOfShape(huge)"), IsRefusedWith("limit of 2^52"));
  EXPECT_THAT(loading("a = Expand(x, wide) b = Expand(x, wider) y = Add(a, b)"),
              IsRefusedWith("(Add)"));
  EXPECT_THAT(loading("y = Gather<axis = 1>(x, three)"), IsRefusedWith("index 3", "out of range"));
  EXPECT_THAT(loading("y = Relu(later) later = Relu(y)"), IsRefusedWith("'later'", "defines"));
  EXPECT_THAT(loading("y = Cast<to = 8>(x)"), IsRefusedWith("STRING"));
}

TEST_F(ImportTest, ShapeArithmeticAndFloatCastsVanish) {
  const Model model = Load(R"(
    g (float16[batch, 2, 3] x) => (double[] y) <int64[1] rest = {-1}> {
      rows = Shape<end = 1>(x)
      narrow = Cast<to = 6>(rows)
      again = Cast<to = 7>(narrow)
      shape = Concat<axis = 0>(again, rest)
      flat = Reshape(x, shape)
      y = Cast<to = 11>(flat)
    })",
                           {.batch = 4});
  EXPECT_EQ(CountOps(model.graph), (OpCounts{{"Reshape", 1}}));
  EXPECT_EQ(model.graph.tensors[model.graph.outputs[0]].type(),
            (TensorType{DType::kFloat32, {4, 6}}));
}

TEST_F(ImportTest, NodesAreNamedAfterTheirModules) {
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1, 2] x) => (float[] y) <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, 2}> {
      [node_linear] h = Gemm(x, w, b)
      [node_Tanh_7] y = Tanh(h)
    })");
  onnx::StringStringEntryProto& scopes =
      *proto.mutable_graph()->mutable_node(0)->add_metadata_props();
  scopes.set_key("pkg.torch.onnx.name_scopes");
  scopes.set_value("['', 'mlp', 'mlp.fc', 'linear']");
  EXPECT_THAT(NodeNames(Load(proto)),
              ElementsAre("mlp.fc/linear/MatMul", "mlp.fc/linear/Add", "mlp.fc/Tanh_7"));
}

constexpr const char* kNormAndDropout = R"(
  g (float[2, 1] x) => (float[] y)
    <float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {0}, float[1] variance = {4},
     float rate = {0.25}, bool on = {1}> {
    n, m, v = BatchNormalization<training_mode = 1, epsilon = 0.0>(x, scale, bias, mean, variance)
    a = Dropout(n, rate, on)
    b = Dropout(n, rate, on)
    y = Add(a, b)
  })";

TEST_F(ImportTest, BatchNormStoresTheUnbiasedVariance) {
  const Model model = Load(kNormAndDropout, {.dropout = 0});
  const std::vector<Array> values = EvaluateModel(model, {{"x", Floats({2, 1}, {0, 10})}});
  EXPECT_THAT(values[model.graph.outputs[0]].ToDoubles(), ElementsAre(-2, 2));
  ASSERT_EQ(model.graph.updates.size(), 2);
  EXPECT_NEAR(values[model.graph.updates[0].value].ToDoubles()[0], 0.5, 1e-5);
  EXPECT_NEAR(values[model.graph.updates[1].value].ToDoubles()[0], 0.9 * 4 + 0.1 * 50, 1e-5);
  EXPECT_EQ(model.initializations.at("mean").mean, 0);
  EXPECT_EQ(model.initializations.at("variance").mean, 1);
}

TEST_F(ImportTest, EvaluationUsesRunningStatisticsAndKeepsTheNames) {
  const Model model = Load(kNormAndDropout, {.training = false});
  EXPECT_THAT(FirstOutput(model, {{"x", Floats({2, 1}, {0, 10})}}), ElementsAre(0, 10));
  EXPECT_THAT(model.graph.updates, IsEmpty());
  EXPECT_THAT(NodeNames(Load(kNormAndDropout)), IsSupersetOf(NodeNames(model)));
}

TEST_F(ImportTest, EachDropoutHasItsOwnStreamAndTheOptionSetsItsRate) {
  std::set<std::pair<int64_t, double>> found;
  for (const std::optional<double> rate : {std::optional<double>(), std::optional(0.5)}) {
    for (const Node& node : Load(kNormAndDropout, {.dropout = rate}).graph.nodes) {
      if (node.op != "Dropout") continue;
      found.emplace(node.attributes.Int("stream"), node.attributes.Float("rate"));
    }
  }
  EXPECT_EQ(found, (decltype(found){{0, 0.25}, {1, 0.25}, {0, 0.5}, {1, 0.5}}));
  const ModelOptions with_dropout{.batch = 1, .sequence = 1, .dropout = 0.1};
  EXPECT_THAT([&] { Load(kLinear, with_dropout); }, IsRefusedWith("`dropout` has nothing to set"));
}

TEST_F(ImportTest, FunctionsThatWouldCopyTooMuchAreRefused) {
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1] x) => (float[] y) { y = local.F(x) }
    <domain: "local", opset_import: ["": 20]>
    F (a) => (b) { b = Relu(a) })");
  onnx::ModelProto twice = proto;
  *twice.add_functions() = proto.functions(0);
  EXPECT_THAT([&] { Load(twice); }, IsRefusedWith("two functions", "local::F"));

  onnx::ModelProto with_graph = proto;
  onnx::AttributeProto& argument = *with_graph.mutable_graph()->mutable_node(0)->add_attribute();
  argument.set_name("body");
  *argument.mutable_g() = proto.graph();
  EXPECT_THAT([&] { Load(with_graph); }, IsRefusedWith("graph 'body'"));

  proto.mutable_functions(0)->mutable_node(0)->set_doc_string(std::string(1 << 20, 'x'));
  const onnx::NodeProto call = proto.graph().node(0);
  for (int i = 0; i < 3000; ++i) *proto.mutable_graph()->add_node() = call;
  EXPECT_THAT([&] { Load(proto); }, IsRefusedWith("limit of 2 GiB"));
}

TEST_F(ImportTest, ShapesAtTheEdgesAreRefusedAtTheNode) {
  const auto loading = [&](const std::string& nodes) {
    return [=, this] {
      Load(R"(g (float[2, 2, 2] x) => (float[] y)
              <float[0, 3] wide = {}, float[3, 0] tall = {}, float[5, 0, 2] none = {},
               float[2, 2, 1] w = {1, 2, 3, 4}, int64[3] far = {1, 1, 1000000000000},
               int64[1] many = {200000}, float one = {1}, int64 zero = {0}> {)" +
           nodes + "}");
    };
  };
  EXPECT_THAT(loading("y = Concat<axis = 0>(wide, tall)"), IsRefusedWith("cannot be joined"));
  EXPECT_THAT(loading("y = Concat<axis = 0>(x, none)"), IsRefusedWith("cannot be joined"));
  EXPECT_THAT(loading("y = ConvTranspose<pads = [1, 1]>(x, w)"), IsRefusedWith("leave nothing"));
  EXPECT_THAT(loading("a = Expand(one, far) y = MaxPool<kernel_shape = [1]>(a)"),
              IsRefusedWith("limit of 2^32"));
  EXPECT_THAT(loading("a = Expand(zero, many) y = Reshape(x, a)"),
              IsRefusedWith("limit of 100000"));
}

TEST_F(ImportTest, TheTopNoneHaveNoElements) {
  const Model model = Load(R"(
    g (float[1, 2] x) => (float[] y) <int64[1] k = {0}> {
      none, at = TopK(x, k)
      y = Concat<axis = 1>(none, x)
    })");
  EXPECT_THAT(FirstOutput(model, {{"x", Floats({1, 2}, {3, 4})}}), ElementsAre(3, 4));
}

TEST_F(ImportTest, AStatisticBehindACastIsStillTracked) {
  const Model model = Load(R"(
    g (float[2, 2] x) => (float[] y)
      <float[2] s = {1, 2}, float[2] b = {0, 1}, float[2] mean = {0, 1}, float[2] var = {4, 5}> {
      m = Cast<to = 1>(mean)
      v = Cast<to = 1>(var)
      y, m2, v2 = BatchNormalization<training_mode = 1>(x, s, b, m, v)
    })");
  std::vector<std::string> tracked;
  for (const StateUpdate& update : model.graph.updates) {
    const Tensor& statistic = model.graph.tensors.at(update.parameter);
    EXPECT_EQ(statistic.kind, TensorKind::kParameter);
    EXPECT_FALSE(statistic.trainable);
    tracked.push_back(statistic.name);
  }
  EXPECT_THAT(tracked, ElementsAre("mean", "var"));
}

TEST_F(ImportTest, ANormThatGainsADimensionKeepsIt) {
  const Model model = Load(R"(
    g (float[1, 2] x) => (float[] y)
      <int64[1] last = {1}, float epsilon = {0.5}, float[1, 1, 1] power = {-0.5}> {
      squares = Mul(x, x)
      mean = ReduceMean(squares, last)
      sum = Add(mean, epsilon)
      factor = Pow(sum, power)
      y = Mul(x, factor)
    })");
  EXPECT_EQ(model.graph.tensors[model.graph.outputs[0]].shape, (Shape{1, 1, 2}));
}

TEST_F(ImportTest, AnyByteButZeroIsTrue) {
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1, 1] x) => (float[] y) {
      places = NonZero(mask)
      reals = Cast<to = 1>(places)
      y = Add(x, reals)
    })");
  std::string bytes(2000, '\0');  // Enough to be read from the file, not from its message.
  bytes[5] = 2;
  bytes[7] = 1;
  onnx::TensorProto& mask = *proto.mutable_graph()->add_initializer();
  mask.set_name("mask");
  mask.set_data_type(onnx::TensorProto::BOOL);
  mask.add_dims(bytes.size());
  mask.set_raw_data(bytes);
  EXPECT_THAT(FirstOutput(Load(proto), {{"x", Floats({1, 1}, {0})}}), ElementsAre(5, 7));
}

TEST_F(ImportTest, TheReachOfAttentionIsKnownWithOrWithoutFusion) {
  for (const bool fuse : {true, false}) {
    for (const int causal : {0, 1}) {
      const std::string graph = fmt::format(
          "g (float[1, 2, 4, 2] x) => (float[] y) {{ y = Attention<is_causal = {}>(x, x, x) }}",
          causal);
      EXPECT_EQ(Load(ParseModel(graph, 23), {.fuse_attention = fuse}).reach,
                causal == 1 ? AttentionReach::kCausal : AttentionReach::kBidirectional);
    }
  }
  // With padding and a finite score, the causal part stays in the bias.
  for (const auto& [seen, reach] : {std::pair{"1, 0, 0, 1, 1, 0, 1, 1, 1", AttentionReach::kCausal},
                                    {"1, 0, 0, 1, 1, 0, 0, 1, 1", AttentionReach::kCausal},
                                    {"1, 1, 0, 1, 1, 1, 0, 1, 1", AttentionReach::kUnknown}}) {
    const std::string graph = fmt::format(R"(
      g (float[1, 2, 3, 2] x, bool[1, 1, 1, 3] real) => (float[] y)
        <bool[3, 3] seen = {{{}}}, float zero = {{0}}, float low = {{-1e9}}> {{
        both = And(seen, real)
        bias = Where(both, zero, low)
        y = Attention(x, x, x, bias)
      }})",
                                          seen);
    EXPECT_EQ(Load(ParseModel(graph, 23)).reach, reach) << seen;
  }
  EXPECT_EQ(Load(kLinear, {.batch = 1, .sequence = 1}).reach, AttentionReach::kUnknown);
}

}  // namespace
}  // namespace partita
