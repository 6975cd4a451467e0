#include "frontend/input_shapes.h"
#include "frontend/trainable.h"
#include "tests/io/scratch.h"

namespace partita {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const std::vector<DeclaredInput> kTranslator = {{"source", {{.symbol = "n"}, {.symbol = "s"}}},
                                                {"target", {{}, {.symbol = "t"}, {.symbol = "w"}}},
                                                {"mask", {{.symbol = "n"}, {1}, {.symbol = "s"}}}};

std::vector<Shape> Resolve(const std::vector<DeclaredInput>& inputs, const ModelOptions& options) {
  std::vector<std::string> warnings;
  return ResolveInputShapes("m.onnx", inputs, options, warnings);
}

TEST(InputShapes, NamesWinOverFlagsAndFlagsOverData) {
  const ModelOptions options{.batch = 4,
                             .sequence = 8,
                             .dims = {{"t", 6}},
                             .data_shapes = {{"source", {100, 9}}, {"target", {100, 9, 5}}}};
  EXPECT_THAT(Resolve(kTranslator, options),
              ElementsAre(Shape{4, 8}, Shape{4, 6, 5}, Shape{4, 1, 8}));
}

TEST(InputShapes, AFixedBatchServesEveryInput) {
  const std::vector<DeclaredInput> inputs = {{"a", {{.symbol = "n"}}}, {"b", {{8}, {3}}}};
  EXPECT_THAT(Resolve(inputs, {}), ElementsAre(Shape{8}, Shape{8, 3}));
  EXPECT_THAT([&] { Resolve(inputs, {.batch = 4}); }, IsRefusedWith("m.onnx", "'b'", "fixed at 8"));
  EXPECT_THAT([&] { Resolve(inputs, {.sequence = 4}); }, IsRefusedWith("`seq=4`"));
}

TEST(InputShapes, RefusalsNameTheFlag) {
  const auto resolve = [](const ModelOptions& options) {
    return [=] { Resolve(kTranslator, options); };
  };
  EXPECT_THAT(resolve({.data_shapes = {{"source", {100, 9}}}}), IsRefusedWith("`batch=N`"));
  EXPECT_THAT(resolve({.batch = 2}), IsRefusedWith("'s' of input 'source'", "`seq=N`"));
  EXPECT_THAT(resolve({.batch = 2, .sequence = 2}), IsRefusedWith("`dim=w=N`"));
  EXPECT_THAT(resolve({.dims = {{"q", 1}}}), IsRefusedWith("`dim` q", "n, s, t, target:0, w"));
  EXPECT_THAT(resolve({.batch = 0}), IsRefusedWith("is 0", "from 1"));
  EXPECT_THAT(resolve({.batch = 1 << 30, .sequence = 1 << 30}), IsRefusedWith("2^40"));
}

TEST(InputShapes, ReportsAssumeWhatIsOpenAndSaySo) {
  std::vector<std::string> warnings;
  EXPECT_THAT(
      ResolveInputShapes("m", kTranslator, {.sequence = 3, .assume_open_dims = true}, warnings),
      ElementsAre(Shape{2, 3}, Shape{2, 3, 32}, Shape{2, 1, 3}));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("`batch=N`"), HasSubstr("`dim=w=N`")));
}

Model ModelWithStatistics() {
  Model model{.path = "m.onnx"};
  for (const char* name : {"fc.weight", "fc.bias", "bn.mean"}) {
    const bool trained = model.stored.size() < 2;
    model.graph.tensors.push_back(
        {name, DType::kFloat32, {2}, TensorKind::kParameter, kNone, trained});
    model.stored.push_back({name, {2}, trained, "as exported"});
  }
  model.graph.updates.push_back({2, 2});
  return model;
}

TEST(Freezing, UnfreezeWinsButNeverTrainsStatistics) {
  Model model = ModelWithStatistics();
  ApplyFreezing({.freeze = {"*"}, .unfreeze = {"*.bias", "bn.*"}}, model);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(model.graph.tensors[i].trainable, i == 1);
    EXPECT_EQ(model.stored[i].trained, i == 1);
  }
  EXPECT_EQ(model.stored[0].reason, "`freeze` *");
  EXPECT_EQ(model.stored[2].reason, "as exported");
}

TEST(Freezing, RefusesAPatternThatMatchesNothing) {
  Model model = ModelWithStatistics();
  EXPECT_THAT([&] { ApplyFreezing({.freeze = {"fc"}}, model); },
              IsRefusedWith("m.onnx", "`freeze` 'fc' matches no"));
}

}  // namespace
}  // namespace partita
