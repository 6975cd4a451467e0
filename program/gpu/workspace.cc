#include "program/gpu/workspace.h"

#include <algorithm>
#include <string>

#include "graph/arithmetic.h"
#include "ops_info/fused/parts.h"
#include "program/gpu/convolution_layout.h"
#include "program/gpu/product_layout.h"

namespace partita {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kHalfBytes = 2;

struct AttentionSizes {
  explicit AttentionSizes(const Call& call) : backward(call.op.ends_with("Grad")) {
    const Call plain = call.op.starts_with("AttentionPacked") ? UnpackedAttention(call) : call;
    const Shape& q = plain.inputs[0].shape;
    const Shape& v = plain.inputs[2].shape;
    matrices = q[0] * q[2];
    queries = q[1];
    keys = v[1];
    width = q[3];
    value_width = v[3];
    grouped = q[2] != v[2];
    trains_bias = backward && call.attributes.Flag("bias_gradient");
    if (!call.attributes.Flag("has_bias")) return;
    const Shape& bias = plain.inputs[backward ? 6 : 3].shape;
    bias_rows = trains_bias ? matrices * queries : NumElements(bias) / bias.back();
  }

  bool backward, grouped, trains_bias;
  int64_t matrices, queries, keys, width, value_width;
  int64_t bias_rows = 0;
};

int64_t AttentionWorkspaceBytes(const Call& call) {
  const AttentionSizes sizes(call);
  const int64_t statistics = sizes.matrices * sizes.queries * sizeof(float);
  const int64_t bias_sums = sizes.trains_bias ? 2 * kMebibyte : 0;
  if (!IsHalf(call.inputs[0].dtype)) return statistics + bias_sums;
  const int64_t bias = sizes.bias_rows * RoundUp(sizes.keys, 8) * kHalfBytes;
  return statistics + (sizes.trains_bias ? 2 : 1) * bias +
         std::max(bias_sums, DnnAttentionWorkspaceBytes(call));
}

// The place of each window's maximum, in a byte where channels are packed.
int64_t MaximaBytes(const Call& call) {
  const Shape& windows = call.inputs[0].shape;
  const bool packed =
      windows.back() % 8 == 0 && NumElements(call.attributes.Ints("kernel")) <= INT8_MAX;
  return NumElements(windows) * (packed ? sizeof(int8_t) : sizeof(int32_t));
}

}  // namespace

// The most is what cuBLAS's manual recommends for Hopper. Small calls have no use for so much.
int64_t AlgorithmWorkspaceBytes(const Call& call) {
  int64_t elements = 0;
  for (const TensorType* type : {&call.inputs[0], &call.inputs[1], &call.outputs[0]}) {
    elements += NumElements(type->shape);
  }
  return std::clamp(16 * elements, kMebibyte, 32 * kMebibyte);
}

int64_t DnnAttentionWorkspaceBytes(const Call& call) {
  constexpr int64_t kTile = 128;
  const AttentionSizes sizes(call);
  if (!sizes.backward) return kMebibyte;
  const int64_t queries = RoundUp(sizes.queries, kTile);
  const int64_t keys = RoundUp(sizes.keys, kTile);
  // dq is made from the scores' stored gradients, or else summed in float32: twice over on Ampere.
  const bool stores_scores = sizes.trains_bias || !call.attributes.Flag("may_vary");
  const int64_t for_dq = stores_scores ? keys * kHalfBytes : 2 * sizes.width * sizeof(float);
  int64_t bytes = queries * (for_dq + sizeof(float));
  // Each query head gets a dk and a dv of its own.
  if (sizes.grouped) bytes += keys * (sizes.width + sizes.value_width) * kHalfBytes;
  return sizes.matrices * bytes + kMebibyte;
}

int64_t GpuWorkspaceBytes(const Call& call) {
  const std::string& op = call.op;
  if (op == "MatMul" || op == "FusedMatMul") {
    return ProductLayout(call).staged_bytes + AlgorithmWorkspaceBytes(call);
  }
  if (op.starts_with("Conv")) {
    const ConvolutionLayout layout(call);
    return layout.staged_bytes + layout.library_bytes;
  }
  if (op.starts_with("Attention")) return AttentionWorkspaceBytes(call);
  return op == "MaxPoolGrad" ? MaximaBytes(call) : 0;
}

}  // namespace partita
