#pragma once

#include <cstdint>

#include "ops_info/ops/position_mask.h"
#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// cuDNN is given no finite bias below this.
inline constexpr float kLowestDnnBias = -30720;

struct AttentionShape {
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t width = 0;
  int64_t value_width = 0;
  // Elements from one position to the next, in q, k and v and in their gradients.
  int64_t query_pitch = 0;
  int64_t key_pitch = 0;
  int64_t value_pitch = 0;
  float scale = 1;
  float cap = 0;  // These two are 0 if there is none.
  float scale_over_cap = 0;

  PositionMask mask;
  int64_t first_query = 0;  // Its global position.

  bool has_bias = false;
  bool raises_bias = false;      // To kLowestDnnBias, as the other pass may run on cuDNN.
  int64_t bias_strides[4] = {};  // Along the scores, [batch, query_heads, queries, keys].

  DropoutMask dropout;  // Its positions are rows of the scores.

  int64_t rows() const { return batch * query_heads * queries; }
};

// What a pass does not use is null.
struct AttentionOperands {
  cudaStream_t stream = nullptr;
  In q, k, v, bias, key;
  const int64_t* document_starts = nullptr;
  const float* sinks = nullptr;
  Out out, lse;  // The gradient only reads these.
  In dout;
  Out dq, dk, dv, dbias;
  void* workspace = nullptr;
};

}  // namespace partita::cuda
