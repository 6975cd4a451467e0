#include "program/gpu/fp8_layout.h"

#include <utility>

#include "graph/arithmetic.h"
#include "ops_info/fp8/description.h"
#include "program/gpu/workspace.h"

namespace partita {

Fp8Layout::Fp8Layout(const Call& call, Fp8Path path) {
  const auto take = [&](int64_t count, DType dtype) {
    return std::exchange(staged_bytes,
                         staged_bytes + RoundUp(count * SizeOf(dtype), kOperandAlignment));
  };
  const Call wide = fp8::WidenedCall(call);
  if (path == Fp8Path::kEmulated) {
    for (int i = 0; i < 2; ++i) take(NumElements(wide.inputs[i].shape), wide.inputs[i].dtype);
    algorithm_bytes = ProductWorkspaceBytes(wide);
    return;
  }
  algorithm_bytes = AlgorithmWorkspaceBytes(wide);
  const auto [a, b] = fp8::Product(call.attributes);
  const bool by_rows = path == Fp8Path::kByRows;
  for (int i = 0; i < 2; ++i) {
    const fp8::Matrix& own = i == 0 ? a : b;
    if (by_rows) codes[i] = take(own.padded_rows() * own.padded_terms(), DType::kUInt8);
    scales[i] =
        take(by_rows ? own.padded_rows() : own.blocks_down() * own.blocks_across() * fp8::kBlock,
             DType::kFloat32);
  }
  stages_result = by_rows || a.rows != a.padded_rows() || b.rows != b.padded_rows();
  if (stages_result) result = take(a.padded_rows() * b.padded_rows(), call.outputs[0].dtype);
}

}  // namespace partita
