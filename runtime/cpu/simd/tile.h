#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

// The arithmetic between attention's products, on f32 tiles that fit the cache. Their rows are padded to a
// multiple of kMaxLanes; the padding may be overwritten, and never reaches a result.

// A query's softmax over the keys so far.
struct RunningSoftmax {
  float largest;
  float sum;  // Of exp(score - largest).
};

// Takes in a row of scores, of which the first `visible` count, and leaves exp(score - largest) in
// its place. If the largest grows, it scales down `weighted`, the sum of values so far, to match.
void AbsorbScores(float* scores, int64_t visible, int64_t size, RunningSoftmax& softmax,
                  float* weighted, int64_t weighted_size);

// Turns a row of scores into probabilities after dropout, and `gradient`, which is theirs, into
// that of the scores. `kept` holds dropout's factors, or is null.
void BackpropagateScores(float* scores, float* gradient, const float* kept, int64_t visible,
                         int64_t size, float log_sum, float output_dot);

float Dot(ConstFloats a, ConstFloats b, int64_t size);

}  // namespace partita::cpu::simd
