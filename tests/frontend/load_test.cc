#include "frontend/load.h"

#include <algorithm>

#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Shape OutputShape(const Model& model) { return model.graph.tensors[model.graph.outputs[0]].shape; }

TEST(LoadModel, ChoosesTheFrontendByThePath) {
  const Scratch scratch;
  const ModelOptions options{.batch = 2, .sequence = 3};
  const std::string config = R"({"model_type": "gpt2", "n_layer": 1, "vocab_size": 5})";
  EXPECT_THAT([&] { LoadModel(scratch.folder(), options); }, IsRefusedWith("no config.json"));
  scratch.Write("config.json", config);
  for (const std::string& path : {scratch.folder(), scratch.Write("TINY.JSON", config)}) {
    EXPECT_THAT(OutputShape(LoadModel(path, options)), ElementsAre(2, 3, 5));
  }
  const std::string text =
      scratch.Write("RELU.ONNXTXT",
                    "\xEF\xBB\xBF<ir_version: 10, opset_import: [\"\" : 18]>\r\n"
                    "m (float[n, s] x) => (float[n, s] y) { y = Relu (x) }\r\n");
  EXPECT_THAT(OutputShape(LoadModel(text, options)), ElementsAre(2, 3));
  EXPECT_THAT([&] { LoadModel(scratch.Write("m.Safetensors", "x"), options); },
              IsRefusedWith("m.Safetensors", "name an ONNX export"));
}

TEST(LoadModel, RefusesBadTextSyntax) {
  const Scratch scratch;
  std::string nested = "m (";
  for (int i = 0; i < 100'000; ++i) nested += "seq(";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"<ir_version: 10>\nm (float[n] x) => (float[n] y) { y Relu (x) }", "line: 2"},
      {"<ir_version: 99999999999999999999999>", "not valid"},
      {nested, "nest past the limit"}};
  for (const auto& [text, reason] : cases) {
    const std::string path = scratch.Write("bad.onnxtxt", text);
    EXPECT_THAT([&] { LoadModel(path, {}); }, IsRefusedWith(path, reason));
  }
}

TEST(LoadModel, ReadsTheFashionMnistExampleWithoutWeights) {
  const Model model = LoadModel("examples/fashion_mnist/model.onnxtxt", {.batch = 100});
  EXPECT_THAT(OutputShape(model), ElementsAre(100, 10));
  EXPECT_THAT(model.warnings, IsEmpty());
  EXPECT_EQ(std::ranges::count(model.graph.tensors, true, &Tensor::trainable), 10);
  EXPECT_EQ(model.graph.updates.size(), 4);
  EXPECT_GT(model.initializations.at("conv1_weight").deviation, 0);
  EXPECT_EQ(model.initializations.at("norm1_weight").mean, 1);
  EXPECT_EQ(model.initializations.at("norm1_variance").mean, 1);
}

}  // namespace
}  // namespace partita
