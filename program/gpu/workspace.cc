#include "program/gpu/workspace.h"

#include <algorithm>

#include "cost_model/attention_blocks.h"
#include "graph/arithmetic.h"
#include "program/gpu/attention_layout.h"
#include "program/gpu/convolution_layout.h"
#include "program/gpu/product_layout.h"

namespace partita {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kHalfBytes = 2;
constexpr int64_t kQueryFactsBytes = 16;  // That one kernel of attention in tiles leaves the next.

// cuDNN takes wider heads on some GPUs only.
constexpr int64_t kWidestOnEveryGpu = 128;

int64_t QueryHeadsOfAllItems(const AttentionDescription& sizes) {
  return sizes.batch * sizes.key_heads * sizes.group;
}

// With what is staged for it.
int64_t ThroughDnnBytes(const Call& call, const AttentionDescription& sizes) {
  const int64_t rows = QueryHeadsOfAllItems(sizes) * sizes.queries;
  const int64_t statistics = rows * sizeof(float);
  // A trained bias goes in full, and so does its gradient.
  int64_t bias_rows = sizes.bias.empty() ? 0 : NumElements(sizes.bias) / sizes.bias.back();
  if (sizes.trains_bias) bias_rows = 2 * rows;
  return statistics + bias_rows * RoundUp(sizes.keys, 8) * kHalfBytes +
         std::max(sizes.trains_bias ? kReductionWorkspaceBytes : 0,
                  DnnAttentionWorkspaceBytes(call));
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
  const AttentionDescription sizes(call);
  if (!sizes.backward) return kMebibyte;
  const int64_t queries = RoundUp(sizes.queries, kTile);
  const int64_t keys = RoundUp(sizes.keys, kTile);
  // dq is made from the scores' stored gradients, or else summed in float32: twice over on Ampere.
  const bool stores_scores = sizes.trains_bias || sizes.is_repeatable;
  const int64_t for_dq = stores_scores ? keys * kHalfBytes : 2 * sizes.width * sizeof(float);
  int64_t bytes = queries * (for_dq + sizeof(float));
  // Each query head gets a dk and a dv of its own.
  if (sizes.group > 1) bytes += keys * (sizes.width + sizes.value_width) * kHalfBytes;
  return QueryHeadsOfAllItems(sizes) * bytes + kMebibyte;
}

int64_t ProductWorkspaceBytes(const Call& call) {
  return ProductLayout(call).staged_bytes + AlgorithmWorkspaceBytes(call);
}

int64_t ConvolutionWorkspaceBytes(const Call& call) {
  const ConvolutionLayout layout(call);
  return layout.staged_bytes + layout.library_bytes;
}

int64_t AttentionWorkspaceBytes(const Call& call) {
  const AttentionDescription sizes(call);
  if (RunsInTiles(sizes)) {
    return sizes.backward ? QueryHeadsOfAllItems(sizes) * sizes.queries * kQueryFactsBytes : 0;
  }
  const int64_t in_blocks = AttentionLayout(AttentionBlocks(sizes)).bytes;
  if (NeedsBlocks(sizes)) return in_blocks;
  const bool may_be_refused = std::max(sizes.width, sizes.value_width) > kWidestOnEveryGpu;
  return std::max(ThroughDnnBytes(call, sizes), may_be_refused ? in_blocks : 0);
}

}  // namespace partita
