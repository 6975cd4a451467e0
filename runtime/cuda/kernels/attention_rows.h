#pragma once

// The kernels between the products of attention in blocks. Each takes whole rows of scores.

#include <cstdint>

#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/attention_heads.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

// Dense arrays [the round's heads, queries, group, keys].
struct ScoreBlock {
  HeadRound round;
  int first_query = 0;  // Among the rank's own.
  int queries = 0;
  int group = 1;
  int first_key = 0;  // These two are multiples of 4, and may reach past the last key.
  int keys = 0;

  float* dots = nullptr;           // Of queries with keys.
  float* weight_slopes = nullptr;  // The dots of dout with values.
  // In the operands' type. In float32 they may lie over the two above.
  Out weights, score_slopes;

  int64_t rows() const { return round.count() * queries * group; }
};

// Writes lse, and the weights of the values: exp(score - the row's largest), or 0 where dropout
// drops it. So they suit float16 however long the row is. What each row's sum must then be
// multiplied by goes to `row_factors`, which is [the round's heads, `head_rows`].
void LaunchAttentionWeights(const AttentionOperands& operands, const AttentionShape& shape,
                            const ScoreBlock& block, float* row_factors, int64_t head_rows);

// Writes the probabilities after dropout as the weights, and the gradients of the scores before any
// cap. If there is a dbias, it also leaves those after the cap over `weight_slopes`, in float32.
void LaunchAttentionSlopes(const AttentionOperands& operands, const AttentionShape& shape,
                           const ScoreBlock& block);

// Adds those to the bias's gradient: result r of `terms` goes to sums[targets(r)], if key_of(r) is
// below `keys`.
struct BiasShare {
  AxesReduction terms;
  Indexer targets;
  Indexer key_of;
  int64_t keys = 0;
};

void LaunchAddBiasShare(cudaStream_t stream, const BiasShare& share, const float* slopes,
                        float* sums, void* workspace);

}  // namespace partita::cuda
