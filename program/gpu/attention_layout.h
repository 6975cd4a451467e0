#pragma once

#include <array>
#include <cstdint>

#include "cost_model/attention_blocks.h"

namespace partita {

// Where the arrays of attention in blocks lie in the workspace. No offset depends on where the
// rank's queries start, so the ranks of a stage need the same.
struct AttentionLayout {
  explicit AttentionLayout(const AttentionBlocks& blocks);

  std::array<int64_t, AttentionBlocks::kParts> parts = {};
  int64_t bias_sums = 0;  // A 16-bit bias's gradient, in float32.
  int64_t scratch = 0;    // For the products' algorithms, and for the parts of the bias's sums.
  int64_t scratch_bytes = 0;
  int64_t bytes = 0;
};

}  // namespace partita
