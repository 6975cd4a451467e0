#include "program/gpu/attention_layout.h"

#include <algorithm>
#include <utility>

#include "graph/arithmetic.h"
#include "program/gpu/workspace.h"

namespace partita {

AttentionLayout::AttentionLayout(const AttentionBlocks& blocks) {
  const auto reserve = [&](int64_t size) {
    return std::exchange(bytes, bytes + RoundUp(size, kOperandAlignment));
  };
  for (size_t part = 0; part < parts.size(); ++part) {
    parts[part] = reserve(blocks.round_items * blocks.round_heads * blocks.head_bytes[part]);
  }
  const AttentionDescription& sizes = blocks.sizes;
  if (sizes.trains_bias && IsHalf(sizes.dtype)) {
    bias_sums = reserve(NumElements(sizes.bias) * sizeof(float));
  }
  scratch_bytes = std::max(blocks.budget / 8, kReductionWorkspaceBytes);
  scratch = reserve(scratch_bytes);
}

}  // namespace partita
