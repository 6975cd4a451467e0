#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/indexing.h"

namespace partita::cuda {

// The target of an index that names nothing which this rank holds.
inline constexpr int64_t kNowhere = -1;

// Positions, in order of their targets, and in their own order among equal targets.
struct SortedPositions {
  const int64_t* targets;
  const int64_t* positions;
  int64_t count;

  __device__ int64_t TargetAt(int64_t slot) const { return targets[positions[slot]]; }

  // The first slot in [begin, end) that does not come before this target and position.
  __device__ int64_t Find(int64_t begin, int64_t end, int64_t target, int64_t position) const {
    while (begin < end) {
      const int64_t middle = begin + (end - begin) / 2;
      const int64_t other = positions[middle];
      if (targets[other] < target || (targets[other] == target && other < position)) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  template <typename Visitor>
  __device__ void ForEachWith(int64_t target, const Visitor& visit) const {
    for (int64_t slot = Find(0, count, target, 0); slot < count && TargetAt(slot) == target;
         ++slot) {
      visit(positions[slot]);
    }
  }
};

// Sorts a Gather's positions by the local rows that they name, in ScatterWorkspaceBytes.
SortedPositions SortByRow(cudaStream_t stream, const GatherShape& shape, In indices,
                          void* workspace);

}  // namespace partita::cuda
