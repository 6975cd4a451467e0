#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"
#include "runtime/cpu/simd/product.h"

// Loops along the sequence in which each channel goes its own way.
namespace partita::cpu::simd {

// The rows that one token's taps reach: its own, and then `count` - 1 more, `step` elements apart.
struct Taps {
  ConstFloats rows;
  int64_t step = 0;
  int64_t count = 0;
  int64_t channels = 0;
};

// to = the sum of each row times its row of `weights`.
void WeighTaps(const Taps& taps, ConstTile weights, Floats to);
// Adds each row times `by` to its row of `sums`.
void AddTapProducts(const Taps& taps, ConstFloats by, Tile sums);

// Some tokens of some channels of a selective scan. The tiles are [states, channels], and are zero
// past the channels, up to a whole vector.
struct ScanChunk {
  static constexpr int64_t kMostTokens = 16;

  int64_t tokens = 0;
  int64_t channels = 0;
  int64_t states = 0;
  int64_t stride = 0;  // From token to token, in what is shaped as `x`.
  ConstFloats x;
  const float* steps = nullptr;
  ConstTile exponents;
  const float* writes = nullptr;  // [tokens, states]
  const float* reads = nullptr;
  bool follows[kMostTokens] = {};  // The token does not start a document.
};

// Takes the state from before the chunk to after it. `after` may be `before`, and `y` may be null.
void AdvanceScan(const ScanChunk& chunk, ConstTile before, Tile after, Floats y);

struct ScanGradients {
  ConstFloats y;
  Tile state;      // After the chunk, and then before it.
  Tile exponents;  // Added to.
  Floats x;
  float* steps = nullptr;
  float* writes = nullptr;  // Over these channels.
  float* reads = nullptr;
};

constexpr int64_t ScanScratchFloats(int64_t states) {
  return (4 * ScanChunk::kMostTokens + 1) * states * kMaxLanes;
}

void BackpropagateScan(const ScanChunk& chunk, ConstTile before, const ScanGradients& gradients,
                       float* scratch);

}  // namespace partita::cpu::simd
