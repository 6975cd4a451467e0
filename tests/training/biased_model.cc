#include "tests/training/biased_model.h"

#include "ops_info/ops/experts.h"
#include "ops_info/ops/routing.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

constexpr int64_t kWidth = 8;
constexpr int64_t kInnerWidth = 3;

void Build(const BiasedModel& model, GraphBuilder& builder) {
  const Shape tokens = {BiasedModel::kRows, BiasedModel::kLength};
  Value x = Gather(builder.Parameter("table", {BiasedModel::kWords, kWidth}),
                   builder.Input("input_ids", DType::kInt64, tokens), 0);
  if (model.has_documents) {
    builder.Input(kPositionsInput, DType::kInt64, tokens);
    builder.Input(kDocumentStartsInput, DType::kInt64, tokens);
  }
  std::vector<Value> routes;
  for (int layer = 0; layer < model.layers; ++layer) {
    const GraphBuilder::Scope scope(builder, fmt::to_string(layer));
    const auto parameter = [&](const char* part, Shape rest, bool trains = true) {
      rest.insert(rest.begin(), model.experts);
      return builder.Parameter(BiasedModel::Name(layer, part), rest, trains);
    };
    const Value normed = Unary("Tanh", x);
    const Value shares = Softmax(Einsum("bsd,ed->bse", {normed, parameter("router", {kWidth})}), 2);
    const Value bias = parameter("bias", {}, /*trains=*/false);
    const Value ids = TopIndices(shares * 8.0 + bias, 2, BiasedModel::kChoices);
    const Value gates = GatherElements(shares, ids, 2);
    const ExpertWeights weights{
        parameter("up", {2, kInnerWidth, kWidth}), parameter("down", {kWidth, kInnerWidth}),
        parameter("up_bias", {2, kInnerWidth}), parameter("down_bias", {kWidth})};
    x = x + Experts(normed, RoutedBy(ids, shares, bias), gates, weights,
                    [](const std::vector<Value>& v) { return Unary("Silu", v[0]) * v[1]; });
    routes.insert(routes.end(), {shares, ids});
  }
  builder.Output(Dense(x, "head", BiasedModel::kWords));
  for (const Value route : routes) builder.Output(route);
}

}  // namespace

std::string BiasedModel::Name(int layer, const char* part) {
  return fmt::format("{}.{}", layer, part);
}

Scenario BiasedModel::ToTrain(const Arrays& weights) const {
  Scenario scenario([model = *this](GraphBuilder& builder) { Build(model, builder); },
                    LossKind::kCrossEntropy, weights);
  const TensorType tokens{DType::kInt64, {kRows, kLength}};
  const Array labels = RandomArray(tokens, 2, 0, kWords - 1);
  for (int64_t i = 0; i < labels.size(); i += 3) labels.values<int64_t>()[i] = kIgnoredLabel;
  scenario.data = {{"input_ids", RandomArray(tokens, 1, 0, kWords - 1)}, {"labels", labels}};
  return scenario;
}

}  // namespace partita
