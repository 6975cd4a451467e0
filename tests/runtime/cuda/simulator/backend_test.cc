// The back end of one GPU, over simulated libraries.
#include <gmock/gmock.h>

#include <stdexcept>

#include "graph/error.h"
#include "ops_info/ops/optimizer_math.h"
#include "runtime/cuda/entry.h"
#include "tests/runtime/cuda/simulator/node.h"
#include "tests/runtime/kernel_conformance.h"
#include "tests/runtime/kernel_harness.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::unique_ptr<Backend> MakeBackend() {
  return std::unique_ptr<Backend>(PartitaMakeCudaBackend({}));
}

INSTANTIATE_TEST_SUITE_P(Simulated, KernelConformance,
                         testing::Values(BackendFactory([] { return MakeBackend(); })));

Trial Product(const std::string& equation, const Shape& a, const Shape& b,
              DType dtype = DType::kFloat32) {
  return MakeTrial("MatMul", {{"equation", equation}},
                   {RandomArray({dtype, a}, 1, -3, 3), RandomArray({dtype, b}, 2, -3, 3)});
}

TEST(SimulatedKernels, ProductsOfAnySizeOfBatchAndOfIntegers) {
  const auto backend = MakeBackend();
  ExpectMatchesReference(*backend, Product("bmk,bk->bm", {70001, 2, 3}, {70001, 3}));
  ExpectMatchesReference(*backend, Product("bkm,bnk->bmn", {2, 3, 4}, {2, 5, 3}, DType::kInt64));
  ExpectMatchesReference(*backend, Product("mbk,bkn->nbm", {4, 2, 3}, {2, 3, 5}, DType::kInt64));
}

TEST(SimulatedKernels, CommonProductsCopyNothing) {
  const auto backend = MakeBackend();
  const auto workspace = [&](const std::string& equation, const Shape& a, const Shape& b) {
    return backend->Prepare(Product(equation, a, b).call)->WorkspaceBytes();
  };
  const int64_t plain = workspace("mk,kn->mn", {2, 3}, {3, 4});
  EXPECT_EQ(workspace("bmk,nk->bmn", {5, 2, 3}, {4, 3}), plain);
  EXPECT_EQ(workspace("bmk,bmn->nk", {5, 2, 3}, {5, 2, 4}), plain);
  EXPECT_EQ(workspace("bhkm,bhkn->bhmn", {5, 6, 3, 2}, {5, 6, 3, 4}), plain);
  EXPECT_GT(workspace("bmhk,bnhk->bhmn", {5, 2, 6, 3}, {5, 4, 6, 3}), plain);
}

TEST(SimulatedKernels, AttentionWithUnequalWidths) {
  const auto backend = MakeBackend();
  const Attributes attributes = {{"scale", 0.1}, {"causal", 1}, {"dropout", 0.0}, {"stream", 0}};
  for (const auto& [width, value_width] : {std::pair{131, 20}, std::pair{20, 259}}) {
    auto next = [seed = 0](int64_t heads, int64_t columns) mutable {
      return RandomArray({DType::kFloat32, {1, 35, heads, columns}}, ++seed);
    };
    const Trial forward =
        MakeTrial("Attention", attributes, {next(2, width), next(1, width), next(1, value_width)});
    ExpectMatchesReference(*backend, forward);
    std::vector<Array> inputs = forward.inputs;
    const std::vector<Array> results = EvaluateReference(forward.call, inputs);
    inputs.insert(inputs.end(), {results[0], results[1], next(2, value_width)});
    ExpectMatchesReference(*backend, MakeTrial("AttentionGrad", attributes, inputs));
  }
}

// Run from their parts, these would need a copy of the largest operand.
TEST(SimulatedKernels, UniversalPatternsNeedLittleWorkspace) {
  const auto backend = MakeBackend();
  const auto expect_little = [&](const std::string& op, const Attributes& attributes,
                                 const std::vector<TensorType>& inputs) {
    const Call call = WholeCall(op, {attributes, inputs, InfoOf(op).Infer(attributes, inputs)});
    EXPECT_LT(backend->Prepare(call)->WorkspaceBytes(), 4 << 20) << op;
  };
  const TensorType x = {DType::kBFloat16, {16384, 768}};
  const TensorType ids = {DType::kInt64, {16384}};
  const TensorType flat = {DType::kFloat32, {1 << 24}};
  const TensorType gradient = {x.dtype, flat.shape};
  expect_little("AddLayerNormGrad", {{"epsilon", 1e-5}}, {x, x, {x.dtype, {768}}, x});
  expect_little("FusedCrossEntropy", {{"smoothing", 0.0}, {"classes", 50257}},
                {{x.dtype, {16384, 50304}}, ids, {DType::kFloat32, ids.shape}});
  expect_little("GatherGradInto", {{"axis", 0}, {"extent", 50257}},
                {{DType::kFloat32, {50257, 768}}, x, ids});
  expect_little("FusedSquares", {}, {{DType::kFloat64, {1}}, gradient});
  expect_little(
      "FusedUpdate", {{"rule", "SgdUpdate"}},
      {{DType::kFloat64, {kSettingCount}}, {DType::kFloat64, {kTotalCount}}, flat, gradient});
}

TEST(SimulatedKernels, Float64IsRefusedWhereItWouldBeRounded) {
  const Trial trial = Product("mk,kn->mn", {2, 3}, {3, 4}, DType::kFloat64);
  EXPECT_THAT([&] { MakeBackend()->Prepare(trial.call); },
              ThrowsMessage<InputError>(HasSubstr("no float64 kernel for MatMul")));
}

TEST(SimulatedMemory, RunningOutNamesTheRemedy) {
  EXPECT_THAT([] { MakeBackend()->Allocate(2 * simulator::kGpuBytes); },
              ThrowsMessage<std::runtime_error>(
                  AllOf(HasSubstr("allocating 2.15 GB on GPU 0"), HasSubstr("lower `batch`"))));
}

}  // namespace
}  // namespace partita
