#include "ops_info/fused/norm_statistics.h"

#include <utility>
#include <vector>

#include "ops_info/fused/formula.h"
#include "ops_info/op_names.h"

namespace partita {
namespace {

TensorType RowsOf(const Call& norm) {
  const auto& [dtype, shape] = norm.inputs[0];
  return {dtype, {NumElements(shape) / shape.back(), shape.back()}};
}

std::vector<TensorType> StatisticsOf(const Call& norm) {
  return std::vector(norm.attributes.Flag("rms") ? 1 : 2,
                     TensorType{DType::kFloat32, {RowsOf(norm).shape[0], 1}});
}

int TermsOf(const Call& norm) { return norm.op == ops::kAddLayerNorm ? 2 : 1; }

}  // namespace

Call NormStatisticsCall(const Call& norm) {
  OpTypes types{norm.attributes, std::vector(TermsOf(norm), RowsOf(norm)), StatisticsOf(norm)};
  if (TermsOf(norm) == 2) types.outputs.insert(types.outputs.begin(), RowsOf(norm));
  return WholeCall("NormStatistics", std::move(types));
}

Call NormalizingCall(const Call& norm) {
  using enum ScalarOp;
  const TensorType x = RowsOf(norm);
  std::vector<TensorType> inputs = StatisticsOf(norm);
  inputs.insert(inputs.begin(), x);
  const int scale = inputs.size();
  inputs.resize(scale + norm.inputs.size() - TermsOf(norm), {x.dtype, {1, x.shape[1]}});

  Formula formula{x.shape, static_cast<int>(inputs.size())};
  const int centred = norm.attributes.Flag("rms") ? 0 : formula.Apply(kSub, {0, 2});
  int y = formula.Apply(kMul, {formula.Apply(kMul, {centred, 1}), scale});
  if (scale + 1 < formula.inputs) y = formula.Apply(kAdd, {y, scale + 1});
  formula.results = {{y, x.dtype}};
  return FusedCall(formula, std::move(inputs));
}

}  // namespace partita
