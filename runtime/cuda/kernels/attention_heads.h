#pragma once

// Copies heads into matrices of their own, as batched products take them, and back.

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Some key heads of some items of the batch.
struct HeadRound {
  int64_t first_item = 0;
  int64_t items = 1;
  int64_t first_head = 0;
  int64_t heads = 1;

  PARTITA_HOST_DEVICE int64_t count() const { return items * heads; }
};

// An operand [batch, positions, key heads, group, width], and its copy [a round's heads, rows,
// columns]. A row is a position and a member of the group, and zeros pad the rows and the columns.
struct HeadMatrices {
  int64_t positions = 0;
  int64_t pitch = 0;  // Elements from one position to the next.
  int64_t group = 1;
  int64_t width = 0;
  int64_t rows = 0;
  int64_t columns = 0;  // A multiple of 8.
};

// The copy has the operand's type.
void LaunchGatherHeads(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                       In operand, void* copy);
// Multiplies by `scale`, and by each row's own factor unless `row_factors` is null.
void LaunchScatterHeads(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                        const float* copy, float scale, const float* row_factors, Out operand);

}  // namespace partita::cuda
