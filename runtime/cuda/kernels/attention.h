#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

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

  bool causal = false;
  int64_t first_query = 0;  // Its global position.

  bool has_bias = false;
  int64_t bias_strides[4] = {};  // Along the scores, [batch, query_heads, queries, keys].

  DropoutMask dropout;  // Its positions are rows of the scores.

  int64_t rows() const { return batch * query_heads * queries; }
  // The gradient keeps a float for each row, ahead of what the bias's reduction needs.
  int64_t GradWorkspaceBytes() const { return (rows() + rows() % 2) * sizeof(float); }
};

// What a pass does not use is null.
struct AttentionOperands {
  cudaStream_t stream = nullptr;
  In q, k, v, bias, key;
  Out out, lse;  // The gradient only reads these.
  In dout;
  Out dq, dk, dv, dbias;
  void* workspace = nullptr;
};

// Neither stores the scores: each block works out those that it needs, a tile at a time.
void LaunchAttention(const AttentionOperands& operands, const AttentionShape& shape);
// If there is a dbias, `bias_sums` says which scores each element of the bias reaches.
void LaunchAttentionGrad(const AttentionOperands& operands, const AttentionShape& shape,
                         const AxesReduction& bias_sums);

}  // namespace partita::cuda
