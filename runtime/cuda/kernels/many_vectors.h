#pragma once

// Kernels that take many parameters in one launch. Their operands are in `all_in` and `all_out`.

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Vectors cut into chunks, which are numbered straight through.
struct ChunkedVectors {
  static constexpr int kMost = 32;
  static constexpr int kChunkSize = 4096;

  void Add(int64_t size) {
    sizes[count] = size;
    first_chunks[count++] = chunks;
    chunks += (size - 1) / kChunkSize + 1;
  }

  int count = 0;
  int64_t chunks = 0;
  int64_t sizes[kMost] = {};
  int64_t first_chunks[kMost] = {};
};

struct UpdateRule {
  int state = 1;  // Vectors of a parameter: 1 for SGD, 2 with its velocity, and 3 for AdamW.
  bool decay = false;
  bool copies = false;
};

// Its workspace is kUpdateWorkspaceBytes.
void LaunchFusedUpdate(const Operands& operands, const ChunkedVectors& vectors, UpdateRule rule);

// Its workspace is a double for each block.
void LaunchFusedSquares(const Operands& operands, const ChunkedVectors& vectors, int64_t blocks);

}  // namespace partita::cuda
