#include <filesystem>
#include <nlohmann/json.hpp>

#include "frontend/assumed_starts.h"
#include "frontend/hf/save.h"
#include "frontend/load.h"
#include "frontend/lora/linear_layers.h"
#include "frontend/needs_conversion.h"
#include "frontend/stored_forms.h"
#include "frontend/weight_files.h"
#include "frontend/weights.h"
#include "ops_info/attention_description.h"
#include "ops_info/step/balance.h"
#include "ops_info/step/precision.h"
#include "tests/frontend/onnx/fixture.h"

namespace partita {
namespace {

using Json = nlohmann::json;
using testing::Contains;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pointwise;

constexpr const char* kMixtralConfig = R"({"model_type": "mixtral", "vocab_size": 11,
    "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "rope_theta": 100,
    "sliding_window": 3, "rms_norm_eps": 1e-5, "initializer_range": 0.5})";

// As transformers computes it.
constexpr const char* kMixtral = R"(
  mixtral (int64[B, S] input_ids, int64[B, S] position_ids, float[11, 8] embed, float[8] norm1,
           float[8, 8] wq, float[4, 8] wk, float[4, 8] wv, float[8, 8] wo, float[8] norm2,
           float[3, 8] router, float[3, 2, 6, 8] up, float[3, 8, 6] down, float[8] norm3,
           float[11, 8] head) => (float[B, S, 11] logits)
      <float[1, 2, 1] frequencies = {1, 0.1}, int64[1] one = {1}, int64[1] two = {2},
       int64[1] last = {-1}, int64[4] heads = {0, 0, -1, 4}, int64[3] joined = {0, 0, 8},
       int64[2] flat = {-1, 8}> {
    rows = Unsqueeze(position_ids, one)
    places = Cast<to = 1>(rows)
    products = MatMul(frequencies, places)
    half = Transpose<perm = [0, 2, 1]>(products)
    angles = Concat<axis = -1>(half, half)
    cosines = Cos(angles)
    sines = Sin(angles)
    cos = Unsqueeze(cosines, one)
    sin = Unsqueeze(sines, one)
    x = Gather(embed, input_ids)
    n1 = RMSNormalization(x, norm1)
    q = local.Heads(n1, wq, heads)
    k = local.Heads(n1, wk, heads)
    v = local.Heads(n1, wv, heads)
    qr = local.Turn(q, cos, sin)
    kr = local.Turn(k, cos, sin)
    attended = partita.Attention<scale = 0.5, window = 3>(qr, kr, v)
    wide = Reshape(attended, joined)
    branch = Einsum<equation = "bsi,oi->bso">(wide, wo)
    y = Add(x, branch)
    n2 = RMSNormalization(y, norm2)
    tokens = Reshape(n2, flat)
    merits = Gemm<transB = 1>(tokens, router)
    shares = Softmax(merits)
    best, ids = TopK(shares, two)
    total = ReduceSum(best, last)
    gates = Div(best, total)
    routed = partita.Experts<activation = gated (float g, float u) => (float a) {
      opening = Sigmoid(g)
      silu = Mul(g, opening)
      a = Mul(silu, u)
    }>(tokens, ids, gates, up, down)
    shape = Shape(y)
    mixed = Reshape(routed, shape)
    z = Add(y, mixed)
    n3 = RMSNormalization(z, norm3)
    logits = Einsum<equation = "bsi,oi->bso">(n3, head)
  }
  <domain: "local", opset_import: ["": 23]>
  Heads (x, w, shape) => (y) {
    flat = Einsum<equation = "bsi,oi->bso">(x, w)
    cut = Reshape(flat, shape)
    y = Transpose<perm = [0, 2, 1, 3]>(cut)
  }
  <domain: "local", opset_import: ["": 23]>
  Turn (x, cos, sin) => (y) {
    first, second = Split<axis = -1, num_outputs = 2>(x)
    minus = Neg(second)
    turned = Concat<axis = -1>(minus, first)
    a = Mul(x, cos)
    b = Mul(turned, sin)
    y = Add(a, b)
  })";

Json MixtralParameters() {
  Json parameters;
  const std::string layer = "model.layers.0.";
  for (const auto& [name, module] :
       std::map<std::string, std::string>{{"embed", "model.embed_tokens"},
                                          {"norm1", layer + "input_layernorm"},
                                          {"wq", layer + "self_attn.q_proj"},
                                          {"wk", layer + "self_attn.k_proj"},
                                          {"wv", layer + "self_attn.v_proj"},
                                          {"wo", layer + "self_attn.o_proj"},
                                          {"norm2", layer + "post_attention_layernorm"},
                                          {"router", layer + "block_sparse_moe.gate"},
                                          {"norm3", "model.norm"},
                                          {"head", "lm_head"}}) {
    parameters[name]["forms"][0]["name"] = module + ".weight";
  }
  parameters["up"] = Json::parse(R"({"forms": [{"name": "model.layers.0.block_sparse_moe.experts.",
      "endings": [".w1.weight", ".w3.weight"], "dims": [[2], [3]]}]})");
  parameters["down"] = Json::parse(R"({"forms": [{"endings": [".w2.weight"], "dims": [[1], [2]],
      "name": "model.layers.0.block_sparse_moe.experts."}]})");
  return parameters;
}

constexpr const char* kOtherConfig =
    R"({"model_type": "other", "rope": {"base": 1}, "limit": [0, Infinity], "dtype": "bfloat16"})";
constexpr const char* kTable = R"(
  table (int64[B, S] input_ids, float[5, 3] w) => (float[B, S, 3] logits) {
    logits = Gather(w, input_ids)
  })";

Array Counting(const Shape& shape, int64_t first = 0) {
  std::vector<int64_t> values = Ascending(NumElements(shape));
  for (int64_t& value : values) value += first;
  return Array::FromInts(shape, values).CastTo(DType::kFloat32);
}

class ConvertedTest : public testing::Test {
 protected:
  // `notes` are added to those of a graph that takes documents.
  std::string Convert(const std::string& config, const std::string& graph, const Json& parameters,
                      const Json& notes = Json::object(), const char* version = "1") const {
    Json all = {{"parameters", parameters}, {"documents", ""}, {"prefix", "model."}};
    all.update(notes);
    onnx::ModelProto model = ParseModel(graph, 23);
    for (const auto& [key, value] :
         std::map<std::string, std::string>{{"partita.version", version},
                                            {"partita.config", config},
                                            {"partita.model", all.dump()}}) {
      onnx::StringStringEntryProto& entry = *model.add_metadata_props();
      entry.set_key(key);
      entry.set_value(value);
    }
    scratch_.Write("config.json", config);
    return scratch_.Write("partita.onnx", model.SerializeAsString());
  }

  std::string ConvertTable(const Json& notes = Json::object(), const char* version = "1") const {
    return Convert(kOtherConfig, kTable, {{"w", Json::object()}}, notes, version);
  }

  // With the weights of the Mixtral that partita builds.
  std::string ConvertMixtral() const {
    const std::string graph =
        Convert(kMixtralConfig, kMixtral, MixtralParameters(), {{"balance_loss", 0.25}});
    const Model built = Load();
    const WeightReader weights = RandomWeights(built, 1);
    WriteTensors(scratch_.Path(kWeightsFile), ParametersToSave(built, DType::kFloat32, weights));
    return graph;
  }

  Model Load(ModelOptions options = {}, const std::string& path = "") const {
    options.batch = 2;
    options.sequence = options.sequence.value_or(5);
    return LoadModel(path.empty() ? scratch_.folder() : path, options);
  }

  // The reason, if the folder is said to need converting.
  std::string WhyNot(const ModelOptions& options = {}) const {
    try {
      Load(options);
    } catch (const NeedsConversion& error) {
      EXPECT_EQ(error.folder(), scratch_.folder());
      EXPECT_EQ(error.sequence(), options.sequence.value_or(5));
      EXPECT_THAT(error.what(), HasSubstr("`python -m partita convert " + scratch_.folder()));
      return error.what();
    }
    return "";
  }

  // The saved folder must hold exactly these tensors, and open again.
  void ExpectSaved(const Model& model, const std::map<std::string, Array>& tensors) const {
    const Scratch saved;
    FolderContents(model, DType::kFloat32)
        .Save(saved.folder(), ParametersToSave(model, DType::kFloat32, model.weights));
    const StoredArrays arrays = ReadWeightsFile(saved.Path(kWeightsFile));
    ASSERT_EQ(arrays.size(), tensors.size());
    for (const auto& [name, want] : tensors) {
      ASSERT_TRUE(arrays.contains(name)) << name;
      EXPECT_EQ(arrays.at(name).shape, want.shape()) << name;
      EXPECT_EQ(arrays.at(name).dtype, want.dtype()) << name;
      EXPECT_EQ(ReadArray(arrays.at(name)).ToDoubles(), want.ToDoubles()) << name;
    }
    EXPECT_EQ(Load({}, saved.folder()).fingerprint, model.fingerprint);
  }

  Scratch scratch_;
};

TEST_F(ConvertedTest, GivesTheLogitsOfTheFamilyThatIsBuiltIn) {
  const std::string graph = ConvertMixtral();
  const std::map<std::string, Array> inputs = {
      {"input_ids", Array::FromInts({2, 5}, {3, 1, 4, 1, 5, 9, 2, 6, 10, 0})},
      {kPositionsInput, Array::FromInts({2, 5}, {0, 1, 0, 1, 2, 0, 0, 2, 5, 7})},
      {kDocumentStartsInput, Array::FromInts({2, 5}, {0, 0, 2, 2, 2, 0, 1, 1, 1, 1})}};
  for (const bool documents : {false, true}) {
    for (const bool fuse : {true, false}) {
      const ModelOptions options{.documents = documents, .fuse_attention = fuse};
      const Model built = Load(options);
      const Model converted = Load(options, graph);
      EXPECT_EQ(built.converted_graph, "");
      EXPECT_EQ(converted.converted_graph, graph);
      EXPECT_THAT(converted.warnings, IsEmpty());
      EXPECT_EQ(TakesDocuments(converted.graph), documents);
      EXPECT_THAT(FirstOutput(converted, inputs),
                  Pointwise(DoubleNear(2e-5), FirstOutput(built, inputs)));
      OpCounts counts = CountOps(converted.graph);
      EXPECT_EQ(counts["RotaryAt"], 2);
      EXPECT_EQ(counts["Cos"], 0);
      EXPECT_EQ(counts["Attention"], fuse ? 1 : 0);
      EXPECT_TRUE(!fuse || counts["Transpose"] == 0);
    }
  }
}

TEST_F(ConvertedTest, ShowsItsRouterToTheStep) {
  const Model model = Load({}, ConvertMixtral());
  EXPECT_EQ(model.balance_loss, 0.25);
  const Graph& graph = model.graph;
  const Node& routing = OnlyNode(graph, "Routing");
  EXPECT_EQ(OnlyNode(graph, "Experts").inputs[1], routing.outputs[0]);
  EXPECT_THAT(graph.tensors[routing.inputs[1]].shape, ElementsAre(2, 5, 3));
  EXPECT_EQ(CountOps(graph)["Softmax"], 1);
  for (const Tensor& tensor : WithPrecision(graph, DType::kBFloat16).tensors) {
    if (tensor.kind != TensorKind::kParameter || tensor.shape.size() < 2) continue;
    EXPECT_EQ(tensor.dtype, tensor.name == "router" ? DType::kFloat32 : DType::kBFloat16)
        << tensor.name;
  }
}

TEST_F(ConvertedTest, BalancesScoresOfASigmoidWithoutTheirBias) {
  Convert(kOtherConfig, R"(
    routed (int64[B, S] input_ids, float[5, 4] w, float[3, 4] router, float[3] bias,
            float[3, 1, 2, 4] up, float[3, 4, 2] down) => (float[B, S, 4] logits)
        <int64[1] two = {2}> {
      x = Gather(w, input_ids)
      merits = Einsum<equation = "bsi,oi->bso">(x, router)
      scores = Sigmoid(merits)
      moved = Add(scores, bias)
      best, ids = TopK(moved, two)
      gates = GatherElements<axis = 2>(scores, ids)
      logits = partita.Experts<activation = plain (float u) => (float a) { a = Relu(u) }>(
          x, ids, gates, up, down)
    })",
          Json::parse(R"({"w": {}, "router": {}, "bias": {}, "up": {}, "down": {}})"));
  Model model = Load();
  EXPECT_THAT(RoutingBiases(model.graph), ElementsAre("bias"));
  EXPECT_FALSE(model.stored[2].trained);
  EXPECT_THAT(model.stored_forms->never_half, Contains("bias"));
  // Every score is a half.
  model.weights = [](const std::string& name, const Shard& shard) {
    return name == "bias" ? Counting({3}) : Array(DType::kFloat32, shard.LocalShape());
  };
  const std::vector<Array> values =
      EvaluateModel(model, {{"input_ids", Array(DType::kInt64, {2, 5})}});
  EXPECT_THAT(values[OnlyNode(model.graph, "Routing").inputs[1]].ToDoubles(),
              testing::Each(DoubleNear(1.0 / 3, 1e-6)));
}

TEST_F(ConvertedTest, AStaleGraphIsNeverUsed) {
  scratch_.Write("config.json", kOtherConfig);
  EXPECT_THAT(WhyNot(), HasSubstr(R"("model_type" is "other")"));
  ConvertTable();
  EXPECT_EQ(WhyNot(), "");
  scratch_.Write("config.json", R"({"limit": [0.0, {"__float__": "Infinity"}], "use_cache": false,
                                    "rope": {"base": 1.0}, "model_type": "other"})");
  EXPECT_EQ(WhyNot(), "");
  for (const auto& [changed, key] :
       std::map<std::string, std::string>{{R"("rope": {"base": 2})", "rope.base"},
                                          {R"("rope": {"base": 1}, "eps": 1)", "eps"},
                                          {R"("use_cache": true)", "rope"}}) {
    scratch_.Write(
        "config.json",
        fmt::format(R"({{"model_type": "other", "limit": [0, Infinity], {}}})", changed));
    EXPECT_THAT(WhyNot(), HasSubstr(fmt::format("\"{}\" in ", key)));
  }

  ConvertTable(Json::object(), "2");
  EXPECT_THAT(WhyNot(), HasSubstr("it is of version 2"));
  ConvertTable({{"code", {{"layers.py", "a = 1\n"}}}});
  scratch_.Write("layers.py", "a = 1\r\n");
  EXPECT_EQ(WhyNot(), "");
  scratch_.Write("layers.py", "a = 2\n");
  EXPECT_THAT(WhyNot(), HasSubstr("layers.py has changed"));
  ConvertTable({{"sequences", {2, 5}}});
  EXPECT_EQ(WhyNot(), "");
  EXPECT_THAT(WhyNot({.sequence = 6}), HasSubstr("is for sequences of at most 5, not 6"));
  EXPECT_THAT(WhyNot({.sequence = 1}), HasSubstr("with `seq=1`"));
  ConvertTable({{"documents", 3}});
  EXPECT_THAT(WhyNot(), HasSubstr("its notes are damaged"));
  std::filesystem::resize_file(ConvertTable(), 40);
  EXPECT_THAT(WhyNot(), HasSubstr("cut short"));
}

TEST_F(ConvertedTest, ASettingThatIsNotBuiltInTakesTheGraph) {
  const std::string config = R"({"model_type": "llama", "hidden_act": "xielu"})";
  scratch_.Write("config.json", config);
  EXPECT_THAT(WhyNot(), HasSubstr(R"("hidden_act" is "xielu")"));
  const std::string graph = Convert(config, kTable, {{"w", Json::object()}});
  EXPECT_EQ(Load().converted_graph, graph);

  const Scratch cache;
  const std::string moved = cache.Path("graph.onnx");
  std::filesystem::rename(graph, moved);
  EXPECT_EQ(Load({.converted_graph = moved}).converted_graph, moved);
  EXPECT_THAT([&] { Load({}, moved); }, IsRefusedWith("is the graph of a converted folder"));
}

TEST_F(ConvertedTest, AFixedSequenceIsTheDefault) {
  std::string graph = kTable;
  graph.replace(graph.find("[B, S]"), 6, "[B, 7]");
  Convert(kOtherConfig, graph, {{"w", Json::object()}});
  EXPECT_THAT(LoadModel(scratch_.folder(), {.batch = 2}).graph.tensors[0].shape, ElementsAre(2, 7));
  EXPECT_THAT(WhyNot(), HasSubstr("is for sequences of 7, not 5"));
}

TEST_F(ConvertedTest, TakesNoDocumentsThatWouldLeak) {
  ConvertTable({{"documents", "its state runs on"}});
  const Model leaking = Load({.documents = true});
  EXPECT_FALSE(TakesDocuments(leaking.graph));
  EXPECT_EQ(leaking.document_leak, "its state runs on");
  ConvertTable({{"documents_up_to", 5}});
  EXPECT_TRUE(TakesDocuments(Load({.documents = true}).graph));
  EXPECT_THAT(Load({.sequence = 6}).document_leak, HasSubstr("more than 5 tokens"));

  const auto convert = [&](int is_causal) {
    Convert(kOtherConfig,
            fmt::format(R"(
      mixing (int64[B, S] input_ids, float[5, 4] w) => (float[B, S, 4] logits) {{
        x = Gather(w, input_ids)
        logits = Attention<is_causal = {}, q_num_heads = 2, kv_num_heads = 2>(x, x, x)
      }})",
                        is_causal),
            {{"w", Json::object()}});
  };
  convert(0);
  EXPECT_THAT([&] { Load({.documents = true}); }, IsRefusedWith("from one document to another"));
  convert(1);
  const Graph graph = Load({.documents = true}).graph;
  EXPECT_EQ(graph.tensors[OnlyNode(graph, "Attention").inputs.back()].name, kDocumentStartsInput);
}

TEST_F(ConvertedTest, MasksThatPlacesDecideAreNotStored) {
  Convert(kOtherConfig, R"(
    masked (int64[B, S] input_ids, int64[B, S] document_starts, float[5, 4] w)
        => (float[B, S, 4] logits)
        <int64 zero = {0}, int64 one = {1}, int64 window = {3}, int64[1] second = {1},
         int64[2] odd = {1, 3}, float open = {0}, float shut = {-3e38}> {
      shape = Shape(input_ids)
      length = Gather(shape, one)
      keys = Range(zero, length, one)
      queries = Unsqueeze(keys, second)
      starts = Unsqueeze(document_starts, odd)
      earlier = LessOrEqual(keys, queries)
      own = GreaterOrEqual(keys, starts)
      edge = Sub(queries, window)
      near = Greater(keys, edge)
      both = And(earlier, own)
      seen = And(both, near)
      mask = Where(seen, open, shut)
      x = Gather(w, input_ids)
      logits = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, mask)
    })",
          {{"w", Json::object()}});
  for (const bool documents : {false, true}) {
    const Model model = Load({.sequence = 4096, .documents = documents});
    const AttentionForm form = AttentionFormOf(OnlyNode(model.graph, "Attention").attributes);
    EXPECT_TRUE(form.mask.causal);
    EXPECT_EQ(form.mask.window, 3);
    EXPECT_EQ(form.has_documents, documents);
    EXPECT_FALSE(form.has_bias);
  }
}

TEST_F(ConvertedTest, OtherSpellingsOfRotaryKeepTheirValues) {
  const std::string halves = R"(
      ac = Mul(a, cos)
      bs = Mul(sin, b)
      as = Mul(a, sin)
      bc = Mul(b, cos)
      first = Sub(ac, bs)
      second = Add(bc, as)
      y = Concat<axis = -1>(first, second))";
  const std::string alternate =
      "a = Slice(x, zero, four, last, two) b = Slice(x, one, four, last, two)";
  const std::string pairs = R"(
      minus = Neg(b)
      left = Unsqueeze(minus, last)
      right = Unsqueeze(a, last)
      stacked = Concat<axis = -1>(left, right)
      turned = Reshape(stacked, heads)
      cosines = local.Twice(cos, last, heads)
      sines = local.Twice(sin, last, heads)
      xc = Mul(x, cosines)
      ts = Mul(turned, sines)
      y = Add(xc, ts))";
  for (const std::string& turn : {"a, b = Split<axis = -1, num_outputs = 2>(x)" + halves,
                                  alternate + halves, alternate + pairs}) {
    const std::string graph = fmt::format(R"(
      turning (int64[B, S] input_ids, int64[B, S] position_ids, float[5, 8] w)
          => (float[B, S, 8] logits)
          <float[2] frequencies = {{1, 0.1}}, float gain = {{1.5}}, int64[1] zero = {{0}},
           int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] four = {{4}}, int64[1] last = {{-1}},
           int64[4] heads = {{0, 0, -1, 4}}, int64[4] column = {{0, 0, 1, 1}},
           int64[3] flat = {{0, 0, 8}}> {{
        rows = Gather(w, input_ids)
        x = Reshape(rows, heads)
        places = Cast<to = 1>(position_ids)
        each = Reshape(places, column)
        angles = Mul(each, frequencies)
        plain_cos = Cos(angles)
        plain_sin = Sin(angles)
        cos = Mul(plain_cos, gain)
        sin = Mul(plain_sin, gain)
        {}
        logits = Reshape(y, flat)
      }}
      <domain: "local", opset_import: ["": 23]>
      Twice (x, last, shape) => (y) {{
        tall = Unsqueeze(x, last)
        both = Concat<axis = -1>(tall, tall)
        y = Reshape(both, shape)
      }})",
                                          turn);
    Convert(kOtherConfig, graph, {{"w", Json::object()}});
    Model converted = Load({.documents = true});
    EXPECT_EQ(CountOps(converted.graph)["RotaryAt"], 1) << turn;
    converted.weights = [](const std::string&, const Shard&) { return Counting({5, 8}); };
    const Array numbers = Array::FromInts({2, 5}, {3, 1, 4, 1, 0, 2, 2, 0, 4, 3});
    const std::map<std::string, Array> inputs = {
        {"input_ids", numbers}, {kPositionsInput, numbers}, {kDocumentStartsInput, numbers}};

    // As an export, it stays in its parts.
    onnx::ModelProto parts = ParseModel(graph, 23);
    AddCountingTensor(parts, "w", {5, 8});
    const Model exported = Load({}, scratch_.Write("parts.onnx", parts.SerializeAsString()));
    EXPECT_EQ(CountOps(exported.graph)["Cos"], 1);
    EXPECT_THAT(FirstOutput(converted, inputs),
                Pointwise(DoubleNear(1e-4), FirstOutput(exported, inputs)))
        << turn;
  }
}

TEST_F(ConvertedTest, AnglesStayInFloat32) {
  Convert(kOtherConfig, R"(
    waves (int64[B, S] input_ids, int64[B, S] position_ids, float[5, 2] w) => (float[B, S, 2] logits)
        <float[2] frequencies = {1, 0.1}> {
      x = Gather(w, input_ids)
      places = Cast<to = 1>(position_ids)
      axis = Constant<value_ints = [2]>()
      column = Unsqueeze(places, axis)
      shape = Constant<value_ints = [1, 2]>()
      row = Reshape(frequencies, shape)
      angles = MatMul(column, row)
      waves = Sin(angles)
      logits = Add(x, waves)
    })",
          {{"w", Json::object()}});
  const Graph graph = WithPrecision(Load({.documents = true}).graph, DType::kBFloat16);
  for (const Node& node : graph.nodes) {
    if (node.op == "Gather") continue;
    EXPECT_NE(graph.tensors[node.outputs[0]].dtype, DType::kBFloat16) << node.name;
  }
}

TEST_F(ConvertedTest, WhatTransformersKeepsInFloat32IsNotRounded) {
  Convert(kOtherConfig, R"(
    wide (int64[B, S] input_ids, float[5, 2] w, float[2, 2] mix, float[1, 2] shift)
        => (float[B, S, 2] logits) <int64[1] first = {0}> {
      x = Gather(w, input_ids)
      y = MatMul(x, mix)
      row = Squeeze(shift, first)
      logits = Add(y, row)
    })",
          Json::parse(R"({"w": {}, "mix": {"float32": true}, "shift": {"float32": true}})"));
  const Graph graph = WithPrecision(Load().graph, DType::kBFloat16);
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = graph.tensors[t];
    EXPECT_EQ(parameter.dtype, parameter.name == "w" ? DType::kBFloat16 : DType::kFloat32);
  }
}

TEST_F(ConvertedTest, WhatTheCodeWidensIsComputedInFloat32) {
  Convert(kOtherConfig, R"(
    widened (int64[B, S] input_ids, float[5, 2] w, float[2] gain, float[2] shift, float[2, 2] mix)
        => (float[B, S, 2] logits) <float one = {1}> {
      x = Gather(w, input_ids)
      [narrow] y = Add(x, shift)
      [offset] scale = Add(gain, one)
      [norm_offset] norm_scale = Add(shift, one)
      normed = RMSNormalization(y, norm_scale)
      z = Div(normed, scale)
      [product] logits = MatMul(z, mix)
    })",
          Json::parse(R"({"w": {}, "gain": {}, "shift": {}, "mix": {}})"),
          Json::parse(R"({"float32": ["offset", "norm_offset", "product"]})"));
  const Graph graph = WithPrecision(Load().graph, DType::kBFloat16);
  for (const TensorId t : graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& parameter = graph.tensors[t];
    EXPECT_EQ(parameter.dtype, parameter.name == "gain" ? DType::kFloat32 : DType::kBFloat16);
  }
}

TEST_F(ConvertedTest, ANormByTheSumOfSquaresIsOneKernel) {
  Convert(kOtherConfig, R"(
    unit (int64[B, S] input_ids, float[5, 4] w) => (float[B, S, 4] logits)
        <float epsilon = {0.5}, int64[1] last = {-1}> {
      x = Gather(w, input_ids)
      squares = Mul(x, x)
      sum = ReduceSum(squares, last)
      padded = Add(sum, epsilon)
      length = Sqrt(padded)
      logits = Div(x, length)
    })",
          {{"w", Json::object()}});
  const Graph graph = Load().graph;
  EXPECT_FALSE(CountOps(graph).contains("ReduceSum"));
  EXPECT_EQ(OnlyNode(graph, "LayerNorm").attributes.Float("epsilon"), 0.125);
  EXPECT_THAT(graph.tensors[OnlyNode(graph, "Mul").inputs[1]].value.ToDoubles(), ElementsAre(0.5));
}

TEST_F(ConvertedTest, ReadsAndSavesWeightsAsTheFolderHasThem) {
  Convert(kOtherConfig, R"(
    forms (int64[B, S] input_ids, float[6, 2] "model.w", float[6, 2] joined, float[2, 2] top,
           float[4, 2] bottom, float[6, 2] turned, int64[6] order) => (float[B, S, 2] logits) {
      shared = Concat<axis = 0>(top, bottom)
      sum = Sum("model.w", joined, shared, turned)
      ids = Gather(order, input_ids)
      logits = Gather(sum, ids)
    })",
          Json::parse(R"({"model.w": {"tied": ["head"]}, "order": {},
              "joined": {"forms": [{"pieces": [["a", 1], ["b", 5]]}]},
              "top": {"forms": [{"name": "c", "rows": [5, 8]}]},
              "bottom": {"forms": [{"name": "c", "rows": [0, 8]}]},
              "turned": {"forms": [{"name": "d", "dims": [[1], [0]]}]}})"));
  std::map<std::string, Array> tensors = {{"w", Counting({6, 2})},
                                          {"a", Counting({1, 2}, 20)},
                                          {"b", Counting({5, 2}, 22)},
                                          {"c", Counting({8, 2}, 40)},
                                          {"d", Counting({2, 6}, 60)},
                                          {"order", Array::FromInts({6}, {5, 4, 3, 2, 1, 0})},
                                          {"tower", Counting({3}).CastTo(DType::kBFloat16)}};
  WriteSafetensors(scratch_.Path(kWeightsFile), tensors);
  const Model model = Load();
  EXPECT_THAT(model.warnings, ElementsAre(HasSubstr("'tower'; those are saved as they are")));
  // The rows 0, 1, 3 and 4 of the second column.
  const Shard strided{{{{2, 0, 2}, {3, 0, 2}}, {{2, 1, 1}}}};
  EXPECT_THAT(model.weights("joined", strided).ToDoubles(), ElementsAre(21, 23, 27, 29));
  EXPECT_THAT(model.weights("turned", strided).ToDoubles(), ElementsAre(66, 67, 69, 70));
  EXPECT_THAT(model.weights("top", Shard::Whole({2, 2})).ToDoubles(), ElementsAre(50, 51, 52, 53));
  EXPECT_EQ(FirstOutput(model, {{"input_ids", Array(DType::kInt64, {2, 5})}})[0],
            10 + 30 + 46 + 65);
  ExpectSaved(model, tensors);

  const auto read = [&] { Load().weights("order", Shard::Whole({6})); };
  tensors["order"].values<int64_t>()[0] = (1 << 24) + 1;
  WriteSafetensors(scratch_.Path(kWeightsFile), tensors);
  EXPECT_THAT(read, IsRefusedWith("integers past 2^24"));
  tensors["head"] = Counting({6, 2}, 1);
  WriteSafetensors(scratch_.Path(kWeightsFile), tensors);
  EXPECT_THAT(read, IsRefusedWith("differs from", "tie_word_embeddings"));

  Convert(kOtherConfig, kTable, Json::parse(R"({"w": {"forms": [{"pieces": [["a", 4]]}]}})"));
  EXPECT_THAT(WhyNot(), HasSubstr("'w' has a stored form that does not fit its shape"));
}

TEST_F(ConvertedTest, StartsAsItsNotesSayAndAdaptsOnlyModules) {
  Convert(
      kOtherConfig, R"(
    starts (int64[B, S] input_ids, float[5, 2] "e.weight", float[2, 2] "a.weight", float[2, 2] raw,
            float[2] scale) => (float[B, S, 5] logits) {
      x = Gather("e.weight", input_ids)
      y = MatMul(x, "a.weight")
      z = MatMul(y, raw)
      scaled = Mul(z, scale)
      logits = Einsum<equation = "bsi,oi->bso">(scaled, "e.weight")
    })",
      Json::parse(R"({"e.weight": {"tied": ["lm_head.weight"], "start": {"mean": 2, "zero_row": 1}},
              "a.weight": {}, "raw": {}, "scale": {"start": {"values": [3, 4]}, "trained": false}})"));
  const Model model = Load();
  EXPECT_FALSE(model.weights);
  EXPECT_FALSE(model.stored.back().trained);
  const WeightReader weights = RandomWeights(model, 0);
  EXPECT_THAT(weights("e.weight", Shard::Whole({5, 2})).ToDoubles(),
              ElementsAre(2, 2, 0, 0, 2, 2, 2, 2, 2, 2));
  EXPECT_THAT(weights("scale", {{{Span{2, 1, 1}}}}).ToDoubles(), ElementsAre(4));
  EXPECT_THAT([&] { weights("raw", Shard::Whole({2, 2})); }, IsRefusedWith("cannot draw 'raw'"));
  const Model assumed = WithAssumedStarts([&](const ModelOptions&) { return Load(); })({});
  EXPECT_GT(assumed.initializations.at("raw").deviation, 0);
  EXPECT_EQ(assumed.initializations.at("e.weight").mean, 2);

  std::map<std::string, bool> adapted;
  for (const LinearLayer& layer : lora::FindLinearLayers(model))
    adapted[layer.module] = layer.is_adapted_by_default;
  EXPECT_EQ(adapted,
            (std::map<std::string, bool>{{"a", true}, {"lm_head", false}, {"raw", false}}));
}

}  // namespace
}  // namespace partita
