#pragma once

#include <cstdint>

#include "runtime/cpu/simd/product.h"

// The arithmetic between linear attention's products, on the f32 tiles of one chunk of tokens.
namespace partita::cpu::simd {

// Products of decays below this become 0, since subnormal numbers stall some processors.
inline constexpr float kLeastDecay = 0x1p-60F;

struct TileShape {
  int64_t rows = 0;
  int64_t columns = 0;
};

// A factor for each row of a tile, or for each element.
struct TileWeights {
  ConstTile values;
  bool per_column = false;
  float factor = 1;
};

// to = from * weights + addend. `addend` may be null, and either source may be `to`.
void Weigh(ConstTile from, const TileWeights& weights, ConstTile addend, Tile to, TileShape shape);

// Adds a * b to `to`: element by element, or else each row's sum to the row's first element.
void AddProducts(ConstTile a, ConstTile b, Tile to, bool per_column, TileShape shape);

// Solves a triangular system in place. For each row i in turn,
//   rows[i] -= the sum over j < i of pairs[i][j] * rated[j];  rated[i] = rates[i] * rows[i].
// The adjoint goes from the last row to the first, and sums pairs[j][i] over j > i.
void Substitute(ConstTile pairs, const float* rates, bool adjoint, Tile rows, Tile rated,
                TileShape shape);

// A chunk in which each channel of the keys has decays of its own.
struct ChannelChunk {
  ConstTile queries;
  ConstTile keys;
  ConstTile decays;
  TileShape shape;
};

// For j <= i, the sum over the channels of queries[i] * keys[j] * the decays after j, up to i. And
// the same with keys[i]. Both are 0 for j > i.
void PairChannels(const ChannelChunk& chunk, Tile query_pairs, Tile key_pairs);

// From the gradients of those pairs, for which that of `key_pairs` must be 0 on the diagonal, adds
// to the gradients of the queries, the keys and the running sums of the decays' logarithms.
void BackpropagateChannels(const ChannelChunk& chunk, ConstTile query_pairs, ConstTile key_pairs,
                           Tile queries, Tile keys, Tile log_sums);

}  // namespace partita::cpu::simd
