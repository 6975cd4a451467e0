#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// The sum along the middle of a view whose `inner` is whole packs, as for a bias's gradient. A
// block takes one chunk of the columns and one band of the rows.
struct ColumnSums {
  static ColumnSums For(AxisView view, DType dtype, int multiprocessors);

  int64_t WorkspaceBytes() const { return bands == 1 ? 0 : bands * view.lines() * sizeof(float); }

  AxisView view;
  int team_size = 1;  // The threads that share a row, each with one pack.
  int64_t chunks = 1;
  int64_t bands = 1;
};

void LaunchColumnSums(const Operands& operands, const ColumnSums& sums);

// Adds up `bands` rows, each of `columns` sums for `first`, then as many for `second` if given.
void LaunchAddBands(cudaStream_t stream, const float* sums, int64_t bands, int64_t columns,
                    Out first, Out second = {});

}  // namespace partita::cuda
