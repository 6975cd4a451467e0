#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/cpu/simd/floats.h"
#include "runtime/cpu/simd/product.h"

namespace partita::cpu::simd {

// The arithmetic between attention's products, on f32 tiles that fit the cache. Their rows are
// padded to a multiple of kMaxLanes; the padding may be overwritten, and never reaches a result.

// A band of queries against a tile of keys.
struct Scores {
  Tile tile;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t first_visible = 0;  // How many keys the first query sees. Each next one sees one more.

  int64_t Visible(int64_t row) const {
    return std::clamp<int64_t>(first_visible + row, 0, columns);
  }
};

// A query's softmax over the keys so far.
struct RunningSoftmax {
  float largest;
  float sum;  // Of exp(score - largest).
};

// Turns each score s into cap * tanh(s / cap). Unless it is null, `slopes` gets the derivative.
void CapScores(const Scores& scores, float cap, Tile slopes);

// Takes in each row of scores, and leaves exp(score - largest) in its place. If the largest grows,
// it scales down the row of `weighted`, the sum of values so far, to match.
void AbsorbScores(const Scores& scores, RunningSoftmax* softmax, Tile weighted, int64_t width);

// Turns scores into probabilities after dropout, and `gradient`, which is theirs, into that of the
// scores. `kept` holds dropout's factors, or is null. With `cap_slopes`, the gradient is that of
// the scores before their cap.
void BackpropagateScores(const Scores& scores, Tile gradient, Tile kept, Tile cap_slopes,
                         const float* log_sums, const float* output_dots);

// The dot product of each row of `a` and the same row of `b`.
void DotRows(Tile a, ConstFloats b, int64_t b_stride, int64_t rows, int64_t width, float* dots);

}  // namespace partita::cpu::simd
