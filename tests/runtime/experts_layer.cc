#include "tests/runtime/experts_layer.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "ops_info/experts_description.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

using enum ExpertsOperand;
using Operands = std::map<ExpertsOperand, Array>;

// A pass of the gradient of `forward`, on the same shards.
Call GradientCall(const Call& forward, const char* op, ExpertsOperand weight = kUp) {
  const ExpertsPass pass = ExpertsPassOf(op);
  ExpertsDescription sizes(forward);
  sizes.weight = weight;
  OpTypes types{pass == ExpertsPass::kGradient ? forward.attributes : AttributesOf(sizes)};
  const std::vector<ExpertsOperand> inputs = sizes.InputsOf(pass);
  for (const ExpertsOperand operand : inputs) types.inputs.push_back(sizes.TypeOf(operand));
  for (const ExpertsOperand operand : sizes.OutputsOf(pass))
    types.outputs.push_back(sizes.TypeOf(operand));
  Call call = WholeCall(op, types);
  const auto shard_of = [&](ExpertsOperand operand) {
    return forward.input_shards[experts_input::kUp + static_cast<int>(operand)];
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] < kTokens) call.input_shards[i] = shard_of(inputs[i]);
  }
  if (pass == ExpertsPass::kWeightGradient) call.output_shards[0] = shard_of(weight);
  return call;
}

Trial TrialOf(const Call& call, const Operands& operands) {
  Trial trial{call};
  for (const ExpertsOperand operand :
       ExpertsFormOf(call.attributes).InputsOf(ExpertsPassOf(call.op)))
    trial.inputs.push_back(operands.at(operand).Reshaped(call.inputs[trial.inputs.size()].shape));
  return trial;
}

// A copy in which the tokens that have no row are NaN.
Array Spoiled(const Array& tokens, const std::vector<int>& rows) {
  const Array spoiled = Array::FromDoubles(tokens.shape(), tokens.ToDoubles(), tokens.dtype());
  const int64_t bytes = tokens.bytes() / std::ssize(rows);
  for (size_t t = 0; t < rows.size(); ++t) {
    if (rows[t] == 0) std::memset(spoiled.data() + t * bytes, 0xFF, bytes);
  }
  return spoiled;
}

}  // namespace

std::vector<LayerResult> RunExpertsLayer(
    const Trial& forward, const std::function<std::vector<Array>(const Trial&)>& run) {
  const ExpertsDescription sizes(forward.call);
  Operands operands;
  for (const ExpertsOperand operand : sizes.InputsOf(sizes.pass))
    operands.emplace(operand, forward.inputs[operands.size()]);
  const std::vector<int64_t> ids = operands[kIds].ToInts();
  const int64_t first = ExpertsPlaceOf(forward.call).first_expert;
  std::vector<int> rows(sizes.tokens());
  uint64_t draw = sizes.dtype == DType::kFloat32 ? 0 : 4;
  for (size_t i = 0; i < ids.size(); ++i) {
    rows[i / sizes.choices] += ids[i] >= first && ids[i] < first + sizes.held;
    draw += ids[i];
  }
  const Array x = Spoiled(operands[kTokens], rows);
  const Array dy = Spoiled(RandomArray(sizes.TypeOf(kTokens), draw), rows);
  const int64_t capacity = std::max(std::reduce(rows.begin(), rows.end()), 1);
  const Call layer =
      draw / 4 % 2 == 0
          ? forward.call
          : OnReceivedRows(forward.call, {sizes.tokens(), sizes.choices, capacity, 1.0 * capacity});

  std::vector<LayerResult> results;
  const auto take = [&](const Call& call, const Array& tokens) {
    operands[kTokens] = tokens;
    const std::vector<Array> outputs = run(TrialOf(call, operands));
    const std::vector<ExpertsOperand> forms =
        ExpertsFormOf(call.attributes).OutputsOf(ExpertsPassOf(call.op));
    for (int i = 0; i < std::ssize(outputs); ++i) {
      if (IsPrivate(forms[i])) {
        operands[forms[i]] = outputs[i];
      } else {
        results.push_back({call, i, outputs[i]});
      }
    }
  };
  take(layer, x);
  take(GradientCall(layer, "ExpertsGrad"), dy);
  for (const ExpertsOperand weight : {kUp, kDown, kUpBias, kDownBias}) {
    if (!operands.contains(weight)) continue;
    const DType dtype = ++draw % 2 == 0 ? sizes.dtype : DType::kFloat32;
    Call call = GradientCall(layer, "ExpertsWeightGrad", weight);
    call = draw / 2 % 2 == 0 ? WithResultType(call, dtype) : AddingTo(call, dtype);
    operands[weight] = RandomArray(call.outputs[0], draw);
    take(call, weight == kUp ? x : dy);
  }
  return results;
}

}  // namespace partita
