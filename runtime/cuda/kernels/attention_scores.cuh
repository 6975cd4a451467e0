#pragma once

// What attention in tiles and attention in blocks both ask about a score.

#include <cmath>
#include <cstdint>

#include "ops_info/ops/philox.h"
#include "runtime/cuda/kernels/attention.h"

namespace partita::cuda {

// Of one of the rank's own queries. `document_starts` may be null.
__device__ inline KeyRange KeysOfQuery(const AttentionShape& shape, const int64_t* document_starts,
                                       int64_t item, int64_t query) {
  return shape.mask.KeysOf(
      shape.first_query + query, shape.keys,
      document_starts == nullptr ? 0 : document_starts[item * shape.queries + query]);
}

struct CappedScore {
  float score;
  float slope;  // By the scaled dot product.
};

// Only for a shape with a cap.
__device__ inline CappedScore Capped(const AttentionShape& shape, float dot) {
  const float bend = tanhf(dot * shape.scale_over_cap);
  return {shape.cap * bend, fmaf(-bend, bend, 1)};
}

// Bit i says whether dropout keeps the score at the global position 4 * `first_draw` + i.
template <int kDraws>
__device__ inline uint32_t KeptOfDraws(uint64_t seed, uint64_t step, uint64_t stream,
                                       uint64_t first_draw, uint32_t keep_threshold) {
  PhiloxWords words[kDraws];
  RandomWords(seed, step, stream, first_draw, words);
  uint32_t bits = 0;
#pragma unroll
  for (int w = 0; w < 4 * kDraws; ++w) {
    if (words[w / 4].word[w % 4] >= keep_threshold) bits |= 1U << w;
  }
  return bits;
}

}  // namespace partita::cuda
