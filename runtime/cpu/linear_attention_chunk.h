#pragma once

// Linear attention over one chunk of tokens, as products. With S the state before the chunk:
//   a[i] = the product of the decays up to token i, and e[i] that of those after it
//   P[i][j] = Q[i] . K[j] times the decays after j, up to i;  M the same with K[i], for j < i
//   R = V - (a K) S - M U, or just V without the delta rule;  U = rates R, which is what is written
//   the result = (a Q) S + P U;  the next state = a[last] S + (e K)' U
// Decays are only ever multiplied, never divided, so they may be as strong as they like. That of a
// token that starts a document is 0.

#include <cstdint>

#include "ops_info/scan_description.h"
#include "runtime/cpu/simd/chunk.h"
#include "runtime/cpu/simd/floats.h"

namespace partita::cpu {

// One thread's tiles. It takes a chunk's queries and keys, and then each head that shares them.
class LinearAttentionChunk {
 public:
  static constexpr int64_t kTokens = 32;

  // Lays the tiles out from `memory`, which is null if only floats() is wanted.
  LinearAttentionChunk(const LinearAttentionDescription& sizes, float* memory);

  int64_t floats() const { return floats_; }

  // Each operand is given at the chunk's first token, with the stride that it has in the call.
  // `queries` is null if only states are wanted.
  void LoadKeys(simd::ConstFloats queries, simd::ConstFloats keys, const TokenLinks& links,
                int64_t first_token, int64_t rows);
  void LoadHead(const float* log_decays, const float* rates);

  // Fills `residuals` with R, and finds U.
  void Write(simd::ConstFloats values, simd::ConstTile state, simd::Tile residuals);
  // These two follow Write. `next` may be `state`.
  void Read(simd::ConstTile state, simd::Floats result);
  void Advance(simd::ConstTile state, simd::Tile next);

  struct HeadGradients {
    simd::ConstFloats result;
    simd::Tile state;  // After the chunk, and then before it.
    simd::Floats values;
    float* log_decays = nullptr;
    float* rates = nullptr;
  };
  // In place of Write, given its residuals.
  void Backpropagate(simd::ConstTile state, simd::ConstTile residuals, const HeadGradients& wanted);
  // Their sums over the heads since LoadKeys.
  void StoreKeyGradients(simd::Floats queries, simd::Floats keys);

 private:
  simd::Tile AddTile(int64_t rows, int64_t columns);
  simd::TileShape key_shape() const { return {rows_, sizes_.key_width}; }
  simd::TileShape value_shape() const { return {rows_, sizes_.value_width}; }
  simd::TileShape state_shape() const { return {sizes_.key_width, sizes_.value_width}; }
  simd::TileWeights RatesAsWeights() const { return {{rates_, 1}}; }
  // For the rows of a state.
  simd::TileWeights WholeDecay() const {
    return {{from_start_.Row(rows_ - 1), per_channel_ ? 1 : 0}};
  }
  void MultiplyDecays(const float* log_decays);
  void BackpropagateState(simd::ConstTile state, simd::Tile of_state);
  void BackpropagatePairs();
  void StoreDecayGradients(float* log_decays);

  const LinearAttentionDescription& sizes_;
  const bool per_channel_;
  float* const memory_;
  int64_t floats_ = 0;
  int64_t rows_ = 0;
  bool has_queries_ = false;
  bool follows_[kTokens] = {};
  float rates_[kTokens] = {};

  simd::Tile queries_, keys_, keys_transposed_;
  simd::Tile query_dots_, key_dots_;         // Q K' and K K'.
  simd::Tile decays_, from_start_, to_end_;  // Each token's own, a and e.
  simd::Tile between_;                       // From token to token, unless they are per channel.
  simd::Tile query_pairs_, key_pairs_;       // P and M.
  simd::Tile reading_queries_, erasing_keys_, writing_keys_;  // a Q, -a K and e K.
  simd::Tile written_;                                        // U.
  simd::Tile result_;                                         // Or its gradient.

  // Gradients.
  simd::Tile of_written_, of_residuals_, of_queries_, of_keys_;
  simd::Tile of_query_pairs_, of_key_pairs_, of_query_dots_, of_key_dots_;
  // Of the logarithms of a, of e, of the decay over the whole chunk, and of each token's own.
  simd::Tile of_from_start_, of_to_end_, of_whole_, of_own_;
  simd::Tile transposed_, product_;  // Temporaries.
};

}  // namespace partita::cpu
