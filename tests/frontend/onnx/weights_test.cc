#include "frontend/weights.h"

#include <sys/resource.h>

#include <cmath>
#include <filesystem>

#include "frontend/onnx/save.h"
#include "io/safetensors.h"
#include "tests/frontend/onnx/fixture.h"

namespace partita {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Names = std::vector<std::string>;

using WeightsTest = OnnxTest;

Names Parameters(const Model& model, bool only_trained) {
  Names names;
  for (const TensorId id : model.graph.TensorsOfKind(TensorKind::kParameter)) {
    const Tensor& tensor = model.graph.tensors[id];
    if (tensor.trainable || !only_trained) names.push_back(tensor.name);
  }
  return names;
}

Names Trained(const Model& model) {
  Names noted;
  for (const StoredTensorNote& note : model.stored) {
    if (note.trained) noted.push_back(note.name);
  }
  EXPECT_EQ(noted, Parameters(model, true));
  return noted;
}

// As PyTorch's default exporter records them. `folded` gives the origin of renamed tensors.
onnx::ModelProto WithSignature(onnx::ModelProto model, const Names& parameters,
                               const std::map<std::string, std::string>& folded = {},
                               const std::string& buffer = "table") {
  std::string signature = fmt::format("b: BUFFER target='{}' persistent=True\n", buffer);
  for (const std::string& name : parameters) {
    signature += fmt::format("p: PARAMETER target='{}'\n", name);
  }
  onnx::StringStringEntryProto& entry = *model.mutable_graph()->add_metadata_props();
  entry.set_key("pkg.torch.export.ExportedProgram.graph_signature");
  entry.set_value(signature);
  for (const auto& [name, origin] : folded) {
    onnx::ValueInfoProto& info = *model.mutable_graph()->add_value_info();
    info.set_name(name);
    onnx::StringStringEntryProto& note = *info.add_metadata_props();
    note.set_key("pkg.onnxscript.optimizer.folded_from");
    note.set_value(fmt::format("['{}']", origin));
  }
  return model;
}

constexpr const char* kMixed = R"(
  g (float[1, 2] x) => (float[] y, float[] z)
    <float[2, 1] val_1 = {1, 2}, float[1] bias = {3}, float[2] table = {1, 2}, float[2] mask = {0, 1},
     float[2] aux = {1, 2}, float half = {0.5}> {
    seen = Less(half, mask)
    scaled = Mul(x, table)
    kept = Where(seen, scaled, half)
    y = Gemm(kept, val_1, bias)
    z = Mul(x, aux)
  })";

onnx::ModelProto ListedMixed() {
  return WithSignature(ParseModel(kMixed), {"fc.weight", "bias", "aux"}, {{"val_1", "fc.weight"}});
}

TEST_F(WeightsTest, WithoutAListWhatAGradientReachesTrains) {
  const Model model = Load(kMixed);
  EXPECT_THAT(Trained(model), ElementsAre("val_1", "bias", "table"));
  EXPECT_THAT(Parameters(model, false), ElementsAre("val_1", "bias", "table", "aux"));
  EXPECT_EQ(model.stored[3].reason, "no gradient reaches it");
  EXPECT_THAT(model.stored[4].reason, HasSubstr("first output"));
  EXPECT_THAT(model.warnings, IsEmpty());
}

TEST_F(WeightsTest, WhatTheExportFrozeStaysAParameterThatCanBeUnfrozen) {
  onnx::ModelProto proto = ListedMixed();
  onnx::StringStringEntryProto& note = *proto.mutable_graph()->add_metadata_props();
  note.set_key("partita.frozen");
  note.set_value("'table'");
  const Model model = Load(proto);
  EXPECT_THAT(Trained(model), ElementsAre("val_1", "bias"));
  EXPECT_THAT(Parameters(model, false), Contains("table"));
  EXPECT_THAT(Trained(Load(proto, {.unfreeze = {"t*"}})), ElementsAre("val_1", "bias", "table"));
}

TEST_F(WeightsTest, AMarkedIdentityStopsTheGradient) {
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1, 2] x) => (float[] y) <float[2] a = {1, 2}, float[2] b = {3, 4}> {
      scaled = Mul(x, a)
      detached = Identity(scaled)
      y = Mul(detached, b)
    })");
  EXPECT_THAT(Trained(Load(proto)), ElementsAre("a", "b"));
  proto.mutable_graph()->mutable_node(1)->add_metadata_props()->set_key("partita.stop_gradient");
  const Model model = Load(proto);
  EXPECT_THAT(Trained(model), ElementsAre("b"));
  EXPECT_THAT(FirstOutput(model, {{"x", Floats({1, 2}, {1, 1})}}), ElementsAre(3, 8));
}

TEST_F(WeightsTest, OneElementTrainsIfItIsNamedAsAParameter) {
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1, 3, 2] x) => (float[] y) <float[2, 1] w = {1, 2}, float[1] b = {3}, float[1] s = {2}> {
      product = MatMul(x, w)
      shifted = Add(b, product)
      y = Mul(shifted, s)
    })");
  proto.mutable_graph()->mutable_initializer(1)->set_name("head.bias");
  proto.mutable_graph()->mutable_node(1)->set_input(0, "head.bias");
  EXPECT_THAT(Trained(Load(proto)), ElementsAre("w", "head.bias"));
}

TEST_F(WeightsTest, OneElementTrainsIfItIsUsedAsAParameter) {
  const auto trained = [&](const char* declaration, const char* nodes,
                           const ModelOptions& options = {}) {
    return Trained(Load(fmt::format(R"(
      g (float[1, 2] x) => (float[] y) <float[2, 1] w = {{1, 2}}, {} k = {{0.5}}> {{
        h = MatMul(x, w)
        {}
      }})",
                                    declaration, nodes),
                        options));
  };
  for (const char* use : {"y = Add(h, k)", "t = Transpose(h) c = Identity(k) y = Add(c, t)",
                          "y = MatMul(h, k)", "y = PRelu(h, k)", "s = Add(h, h) y = Add(s, k)",
                          "t = Transpose(w) p = Mul(x, t) s = ReduceSum(p) y = Add(s, k)"}) {
    EXPECT_THAT(trained("float[1, 1]", use), ElementsAre("w", "k")) << use;
  }
  for (const char* use :
       {"s = Add(h, k) y = Sqrt(s)", "s = Add(h, k) y = Div(x, s)", "y = Mul(h, k)",
        "s = Add(h, k) y = Mul(s, k)", "s = Mul(h, h) y = Add(s, k)",
        "t = Transpose(h) s = MatMul(h, t) y = Add(s, k)"}) {
    EXPECT_THAT(trained("float[1]", use), ElementsAre("w")) << use;
  }
  const char* power = "s = Add(h, k) y = Pow(s, e)";
  EXPECT_THAT(trained("float e = {2}, float[1]", power), ElementsAre("w", "k"));
  EXPECT_THAT(trained("float e = {-0.5}, float[1]", power), ElementsAre("w"));
  EXPECT_THAT(trained("float", "y = Add(h, k)"), ElementsAre("w"));
  EXPECT_THAT(trained("float[1]", "y = Add(h, k)", {.freeze = {"k"}}), ElementsAre("w"));
}

TEST_F(WeightsTest, ALossesClassWeightsDoNotTrain) {
  EXPECT_THAT(Trained(Load(R"(
    g (float[2, 2] x, int64[2] y) => (float loss) <float[2] w = {1, 2}, float[2] classes = {1, 9}> {
      scores = Mul(x, w)
      loss = SoftmaxCrossEntropyLoss(scores, y, classes)
    })")),
              ElementsAre("w"));
}

TEST_F(WeightsTest, TheExportersListDecides) {
  const Model model = Load(ListedMixed());
  EXPECT_THAT(Trained(model), ElementsAre("val_1", "bias"));
  EXPECT_THAT(model.stored[0].reason, HasSubstr("fc.weight"));
  EXPECT_THAT(model.warnings, IsEmpty());
}

TEST_F(WeightsTest, FreezingGoesByEitherName) {
  const Model frozen = Load(ListedMixed(), {.freeze = {"fc.*"}});
  EXPECT_THAT(Trained(frozen), ElementsAre("bias"));
  EXPECT_THAT(Parameters(frozen, false), Contains("val_1"));
  EXPECT_THAT(Trained(Load(ListedMixed(), {.freeze = {"*"}, .unfreeze = {"ta*", "aux", "h*"}})),
              ElementsAre("table"));
  EXPECT_THAT(Trained(Load(ListedMixed(), {.unfreeze = {"half"}})), Contains("half"));
  EXPECT_THAT([&] { Load(ListedMixed(), {.freeze = {"decoder*"}}); }, IsRefusedWith("decoder*"));
}

TEST_F(WeightsTest, StartingValuesFollowEachParametersUse) {
  const Model model = Load(kMixed);
  EXPECT_DOUBLE_EQ(model.initializations.at("val_1").deviation, std::sqrt(0.5));
  EXPECT_EQ(model.initializations.at("table").mean, 1);
  EXPECT_EQ(model.initializations.at("bias").mean, 0);
  EXPECT_EQ(model.initializations.at("bias").deviation, 0);
}

auto WarnsOf(const std::string& change, const std::string& remedy) {
  return Contains(AllOf(HasSubstr(change), HasSubstr(remedy)));
}

TEST_F(WeightsTest, TheDefaultExportersChangesAreReported) {
  const onnx::ModelProto proto = ParseModel(kMixed);
  EXPECT_THAT(
      Load(WithSignature(proto, {"table"}, {{"val_1", "table"}}), {.as_exported = true}).folds,
      WarnsOf("several copies or parts of 'table'", "optimize=False"));
  EXPECT_THAT(Load(WithSignature(proto, {"bias", "norm2.bias"})).warnings,
              WarnsOf("no tensor for 'norm2.bias'", "optimize=False"));
  EXPECT_THAT(Load(WithSignature(proto, {"offsets"}, {{"table", "offsets"}})).folds,
              WarnsOf("computes from 'offsets'", "optimize=False"));
  EXPECT_THAT(
      Load(WithSignature(proto, {"offsets"}, {{"table", "offsets"}}), {.freeze = {"offsets"}})
          .folds,
      IsEmpty());
  const Model unused = Load(WithSignature(proto, {"bias"}, {}, "aux.running_var"));
  EXPECT_THAT(unused.folds, IsEmpty());
  EXPECT_THAT(unused.warnings, WarnsOf("no BatchNorm 'aux'", "TrainingMode.TRAINING"));
}

TEST_F(WeightsTest, AFoldedBatchNormIsFoundByAnyOfItsTraces) {
  const auto convolution = [](const std::string& weight, const std::string& bias) {
    return ParseModel(fmt::format(R"(
      g (float[1, 1, 2] x) => (float[] y) <float[1, 1, 2] "{0}" = {{1, 2}}, float[1] "{1}" = {{3}}> {{
        y = Conv(x, "{0}", "{1}")
      }})",
                                  weight, bias));
  };
  onnx::ModelProto noted = WithSignature(convolution("w", "b"), {"w", "b"});
  onnx::StringStringEntryProto& note =
      *noted.mutable_graph()->mutable_node(0)->add_metadata_props();
  note.set_key("pkg.onnxscript.rewriter.rule_name");
  note.set_value("FuseBatchNormIntoConv");
  for (const onnx::ModelProto& proto :
       {noted, WithSignature(convolution("w", "x_bias"), {"w"}, {}, "bn.running_var"),
        convolution("onnx::Conv_7", "onnx::Conv_8")}) {
    const Model model = Load(proto);
    EXPECT_EQ(Trained(model).size(), 2);
    EXPECT_THAT(model.folds, WarnsOf("BatchNorm was folded", "TrainingMode.TRAINING"));
  }
}

TEST_F(WeightsTest, FixedStatisticsAndMergedTensorsAreReported) {
  const Model model = Load(R"(
    g (float[1, 2] x) => (float[] y)
      <float[2] scale = {1, 1}, float[2] mean = {0, 0}, float[2] variance = {1, 2}> {
      lost = Identity(scale)
      y = BatchNormalization(x, scale, lost, mean, variance)
    })",
                           {.unfreeze = {"*"}});
  EXPECT_THAT(Trained(model), ElementsAre("scale"));
  EXPECT_THAT(Parameters(model, false), ElementsAre("scale", "mean", "variance"));
  EXPECT_THAT(model.warnings, WarnsOf("merged 'lost'", "TrainingMode.TRAINING"));
  EXPECT_THAT(model.warnings, WarnsOf("fixed statistics", "TrainingMode.TRAINING"));
}

onnx::ModelProto Wide(int64_t columns = 200) {
  onnx::ModelProto model = ParseModel(R"(
    g (float[1, 3] x) => (float[] y) <int64[1] axes = {0}> {
      h = MatMul(x, w)
      y = Squeeze(h, axes)
    })");
  AddCountingTensor(model, "w", {3, columns});
  return model;
}

std::vector<double> Corner(const Model& model) {
  return model.weights("w", {{{Span{3, 1, 2}}, {Span{200, 198, 2}}}}).ToDoubles();
}

TEST_F(WeightsTest, ALargeTensorIsReadFromTheFileShardByShard) {
  const Model model = Load(Wide());
  EXPECT_THAT(Corner(model), ElementsAre(398, 399, 598, 599));
  std::filesystem::resize_file(model.path, 100);
  EXPECT_THAT([&] { Corner(model); }, IsRefusedWith("model.onnx", "'w'"));
}

TEST_F(WeightsTest, ExternalDataIsNeededOnlyWhenRead) {
  onnx::ModelProto proto = Wide();
  const std::string bytes = MakeExternal(*proto.mutable_graph()->mutable_initializer(1), "w.bin");
  const Model model = Load(proto);
  EXPECT_THAT([&] { Corner(model); }, IsRefusedWith("w.bin", "'w'"));
  scratch_.Write("w.bin", bytes.substr(0, 1000));
  EXPECT_THAT([&] { Corner(model); }, IsRefusedWith("w.bin", "'w'"));
  scratch_.Write("w.bin", bytes);
  EXPECT_THAT(Corner(model), ElementsAre(398, 399, 598, 599));
}

TEST_F(WeightsTest, ImportAllocatesNoWeight) {
  // 137 billion parameters, under the transpose and the cast that exporters put on weights.
  onnx::ModelProto proto = ParseModel(R"(
    g (float[1, 262144] x) => (float[] y) <float[1] w = {0}> {
      turned = Transpose(w)
      cast = Cast<to = 1>(turned)
      y = MatMul(x, cast)
    })");
  onnx::TensorProto& weight = *proto.mutable_graph()->mutable_initializer(0);
  weight.clear_float_data();
  weight.set_dims(0, 524288);
  weight.add_dims(262144);
  weight.set_data_location(onnx::TensorProto::EXTERNAL);
  weight.add_external_data()->set_key("location");
  weight.mutable_external_data(0)->set_value("absent.bin");
  EXPECT_THAT(Trained(Load(proto)), ElementsAre("w"));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  EXPECT_LT(usage.ru_maxrss * 1024.0, 2e9);
}

TEST_F(WeightsTest, AnAbsentTableDoesNotStopPlanning) {
  onnx::ModelProto proto = Wide();
  MakeExternal(*proto.mutable_graph()->mutable_initializer(1), "absent.bin");
  const Model model = Load(WithSignature(proto, {}));
  EXPECT_THAT(Trained(model), IsEmpty());
  EXPECT_THAT(model.warnings, WarnsOf("absent.bin", "'w'"));
}

TEST_F(WeightsTest, MalformedTensorsAreRefusedByName) {
  onnx::ModelProto proto = Wide();
  onnx::TensorProto& weight = *proto.mutable_graph()->mutable_initializer(1);
  weight.set_dims(1, 201);
  EXPECT_THAT([&] { Load(proto); }, IsRefusedWith("model.onnx", "'w'", "2400 bytes"));
  MakeExternal(weight, "../w.bin");
  EXPECT_THAT([&] { Load(proto); }, IsRefusedWith("'w'", "../w.bin"));
}

WeightReader Negated(const Model& model) {
  return [read = model.weights](const std::string& name, const Shard& shard) {
    const Array values = read(name, shard).CastTo(DType::kFloat64);
    for (double& value : values.values<double>()) value = -value;
    return values;
  };
}

// A table that is read again, transposed, by the head.
onnx::ModelProto Tied(const std::string& head, const char* values = "1, 3, 5, 2, 4, 6") {
  return ParseModel(fmt::format(R"(
    g (int64[1] x) => (float[] y) <float[3, 2] table = {{1, 2, 3, 4, 5, 6}}, float[2, 3] "{0}" = {{{1}}}> {{
      h = Gather(table, x)
      y = MatMul(h, "{0}")
    }})",
                                head, values));
}

TEST_F(WeightsTest, CopiesOfOneParameterTrainAndAreSavedAsOne) {
  for (const onnx::ModelProto& proto :
       {WithSignature(Tied("val_4"), {"table"}, {{"val_4", "table"}}), Tied("onnx::MatMul_7")}) {
    const std::string head = proto.graph().initializer(1).name();
    const Model model = Load(proto);
    EXPECT_THAT(Trained(model), ElementsAre("table"));
    EXPECT_THAT(model.folds, IsEmpty());
    EXPECT_THAT(FirstOutput(model, {{"x", Array::FromInts({1}, {1})}}), ElementsAre(11, 25, 39));
    SaveOnnx(model, model.path, Negated(model));
    EXPECT_THAT(Trained(LoadOnnx(model.path, {})), ElementsAre("table"));
    const Model apart = LoadOnnx(model.path, {.as_exported = true});
    EXPECT_THAT(apart.weights(head, Shard::Whole({2, 3})).ToDoubles(),
                ElementsAre(-1, -3, -5, -2, -4, -6));
  }
  const Model reshaped =
      Load(WithSignature(Tied("view", "1, 2, 3, 4, 5, 6"), {"table"}, {{"view", "table"}}));
  EXPECT_THAT(Trained(reshaped), ElementsAre("table"));
  EXPECT_THAT(FirstOutput(reshaped, {{"x", Array::FromInts({1}, {0})}}), ElementsAre(9, 12, 15));
}

TEST_F(WeightsTest, TensorsThatAreNotShownToBeCopiesStayApart) {
  const char* other = "1, 3, 5, 2, 4, 7";
  EXPECT_THAT(Trained(Load(Tied("head"))), ElementsAre("table", "head"));
  EXPECT_EQ(Trained(Load(Tied("onnx::MatMul_7", other))).size(), 2);
  EXPECT_THAT(Load(WithSignature(Tied("val_4", other), {"table"}, {{"val_4", "table"}})).folds,
              WarnsOf("would train apart", "partita.export"));
}

TEST_F(WeightsTest, WeightsWhoseCopiesDifferAreRefused) {
  const Model model = Load(Tied("onnx::MatMul_7"));
  const std::string path = scratch_.Path("apart.safetensors");
  WriteSafetensors(path, {{"table", Floats({3, 2}, {1, 2, 3, 4, 5, 6})},
                          {"onnx::MatMul_7", Floats({2, 3}, {1, 2, 3, 4, 5, 6})}});
  EXPECT_THAT([&] { SafetensorsWeights(path, model); },
              IsRefusedWith("differs from 'table'", "`as-exported`"));
}

TEST_F(WeightsTest, SavingOverTheSourceGivesTheModelWithNewWeights) {
  const Model model = Load(Wide(600'000));
  SaveOnnx(model, model.path, Negated(model));
  const Model saved = LoadOnnx(model.path, {});
  EXPECT_EQ(saved.fingerprint, model.fingerprint);
  const std::vector<double> sums = FirstOutput(saved, {{"x", Floats({1, 3}, {1, 1, 1})}});
  EXPECT_EQ(sums.front(), -1'800'000);
  EXPECT_EQ(sums.back(), -1'800'000 - 3 * 599'999);
}

TEST_F(WeightsTest, AModelTooLargeForOneFileGetsExternalData) {
  const std::string target = scratch_.Path("saved.onnx");
  Model model = Load(Wide());
  for (const double sign : {-1, 1, -1}) {
    SaveOnnx(model, target, Negated(model), 2000);
    model = LoadOnnx(target, {});
    EXPECT_LT(std::filesystem::file_size(target), 2000);
    EXPECT_EQ(Corner(model)[0], sign * 398);
    EXPECT_NE(std::filesystem::exists(target + ".data"),
              std::filesystem::exists(target + ".data2"));
  }
}

TEST_F(WeightsTest, AFailedSaveLeavesTheOldModel) {
  const Model model = Load(Wide());
  const WeightReader failing = [](const std::string&, const Shard&) -> Array {
    throw InputError("no weights");
  };
  EXPECT_THAT([&] { SaveOnnx(model, model.path, failing); }, IsRefusedWith("no weights"));
  EXPECT_THAT(Corner(LoadOnnx(model.path, {})), ElementsAre(398, 399, 598, 599));
}

}  // namespace
}  // namespace partita
