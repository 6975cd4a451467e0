// Functions of functions.h that have no operator of their own.

#include <numeric>

#include "ops_info/ops/functions.h"

namespace partita {

Value Iota(GraphBuilder& builder, int64_t count) {
  const Array array(DType::kInt64, {count});
  const auto values = array.values<int64_t>();
  std::iota(values.begin(), values.end(), 0);
  return builder.Constant(array);
}

Value LogSoftmax(Value x, int axis) {
  const Value shifted = x - StopGradient(ReduceMax(x, {axis}, /*keep_dims=*/true));
  return shifted - Unary("Log", ReduceSum(Unary("Exp", shifted), {axis}, /*keep_dims=*/true));
}

}  // namespace partita
