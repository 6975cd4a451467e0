#include "program/lower/partial_attention.h"

#include <algorithm>
#include <limits>

namespace partita {
namespace {

using enum ScalarOp;

}  // namespace

int64_t KeySubset::CountBefore(int64_t position) const {
  const int64_t past = std::max<int64_t>(position - first, 0);
  return period == 0 ? past : past / period * run + std::min(past % period, run);
}

LocalArray KeySubset::CountBefore(LocalArrays& arrays, const LocalArray& positions) const {
  const auto with = [&](ScalarOp op, const LocalArray& array, int64_t number) {
    return arrays.Apply(op, {array, arrays.Scalar(number, array.dtype)});
  };
  LocalArray past = first == 0 ? positions : with(kMax, with(kSub, positions, first), 0);
  if (period == 0) return past;
  return arrays.Apply(
      kAdd, {with(kMul, with(kDiv, past, period), run), with(kMin, with(kMod, past, period), run)});
}

std::vector<LocalArray> JoinAttention(LocalArrays& arrays,
                                      const std::vector<std::vector<LocalArray>>& parts,
                                      const std::vector<TensorType>& types) {
  constexpr int kOut = 0, kLogSum = 1;
  if (parts.size() == 1) return parts[0];
  if (parts.empty()) {
    return {arrays.Filled(types[kOut], 0),
            arrays.Filled(types[kLogSum], -std::numeric_limits<double>::infinity())};
  }
  const DType wide = types[kLogSum].dtype;
  // It is finite, so that no infinity is taken from another.
  LocalArray largest = arrays.Scalar(std::numeric_limits<float>::lowest(), wide);
  for (const auto& part : parts) largest = arrays.Apply(kMax, {part[kLogSum], largest});
  std::vector<LocalArray> weights;
  weights.reserve(parts.size());
  for (const auto& part : parts)
    weights.push_back(arrays.Apply(kExp, {arrays.Apply(kSub, {part[kLogSum], largest})}));
  const LocalArray total = arrays.Sum(weights, types[kLogSum]);
  const LocalArray log_sum = arrays.Apply(kAdd, {largest, arrays.Apply(kLog, {total})});

  // The total is at least 1, unless the query saw nothing.
  const LocalArray divisor = arrays.Apply(kMax, {total, arrays.Scalar(1, wide)});
  TensorType column = types[kLogSum];
  column.shape.push_back(1);
  for (LocalArray& weight : weights)
    weight = LocalArray::In(arrays.Apply(kDiv, {weight, divisor}).buffer, column);
  std::vector<LocalArray> terms;
  terms.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i)
    terms.push_back(arrays.Apply(kMul, {arrays.Cast(parts[i][kOut], wide), weights[i]}));
  return {arrays.Cast(arrays.Sum(terms, {wide, types[kOut].shape}), types[kOut].dtype), log_sum};
}

}  // namespace partita
