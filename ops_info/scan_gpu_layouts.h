#pragma once

// How the scans divide their work on a GPU, and where their kernels keep what in the workspace. The
// prediction of memory and the CUDA back end both read this. Places and sizes count floats.

#include <cstdint>

#include "ops_info/scan_description.h"

namespace partita {

struct LinearAttentionGpuLayout {
  static constexpr int kChunk = 64;  // Tokens.
  static constexpr int kSquare = kChunk * kChunk;

  explicit LinearAttentionGpuLayout(const LinearAttentionDescription& sizes);

  int64_t chunks;   // In a row.
  int64_t run;      // The heads of a group whose gradients of queries and keys one block adds up.
  int64_t runs;     // In a group.
  int64_t workers;  // The blocks that have scratch memory.
  int64_t table_floats;    // The products of one head's decays over one chunk.
  int64_t scratch_floats;  // One worker's.

  // For each chunk of each head.
  int64_t tables;
  int64_t corrections;      // A square, under the delta rule.
  int64_t states;           // Before the chunk.
  int64_t state_gradients;  // After it.
  // Shaped as the values.
  int64_t residuals;
  int64_t write_gradients;
  // Shaped as the keys, for each run.
  int64_t query_parts;
  int64_t key_parts;
  int64_t scratch;
  int64_t bytes;
};

struct SelectiveScanGpuLayout {
  static constexpr int kChunk = 16;  // Tokens.
  static constexpr int kBand = 32;   // The channels of a warp.

  explicit SelectiveScanGpuLayout(const SelectiveScanDescription& sizes);

  int64_t chunks;  // In a row.
  int64_t bands;

  // [batch, chunks, states, channels]: before each chunk, and after it.
  int64_t states;
  int64_t state_gradients;
  // [bands, tokens, states]
  int64_t write_parts;
  int64_t read_parts;
  int64_t bytes;
};

struct CausalConvGpuLayout {
  static constexpr int kPartTokens = 64;

  explicit CausalConvGpuLayout(const CausalConvDescription& sizes);

  int64_t parts;

  int64_t weight;        // [taps, channels]
  int64_t weight_parts;  // The same, for each part of the tokens.
  int64_t bytes;
};

}  // namespace partita
