// A counting sort, without atomics.

#include <cassert>

#include "runtime/cuda/experts/rows.h"
#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {
namespace {

constexpr int kNotHeld = -1;

__device__ int HeldExpertOf(const SortedRows& rows, int choice) {
  const int64_t id = rows.ids[choice];
  const bool held = id >= rows.first_expert && id < rows.first_expert + rows.experts;
  return held ? id - rows.first_expert : kNotHeld;
}

// Counts each expert's rows in a chunk, and leaves each choice's place among those in `row_of`.
__device__ void CountChunk(const SortedRows& rows, int chunk) {
  __shared__ int experts[SortedRows::kChunk];
  __shared__ int places[SortedRows::kChunk];
  const int first = chunk * SortedRows::kChunk;
  const int left = rows.all_choices() - first;
  for (int i = threadIdx.x; i < SortedRows::kChunk; i += kBlockSize) {
    experts[i] = i < left ? HeldExpertOf(rows, first + i) : kNotHeld;
    places[i] = kNotHeld;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < rows.experts; expert += kBlockSize) {
    int count = 0;
#pragma unroll 16
    for (int i = 0; i < SortedRows::kChunk; ++i) {
      if (experts[i] == expert) places[i] = count++;
    }
    rows.counts[int64_t{expert} * rows.chunks() + chunk] = count;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SortedRows::kChunk && i < left; i += kBlockSize)
    rows.row_of[first + i] = places[i];
}

// A warp replaces each value by the sum of those before it, and returns the sum of all.
__device__ int SumUpInPlace(int* values, int count) {
  int earlier = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int i = first + Lane();
    int before = earlier;
    int sum = i < count ? values[i] : 0;  // Over more lanes after each exchange.
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int partners = FromPartner(sum, distance);
      if ((Lane() & distance) != 0) before += partners;
      sum += partners;
    }
    if (i < count) values[i] = before;
    earlier += sum;
  }
  return earlier;
}

}  // namespace

void LaunchSortRows(cudaStream_t stream, const SortedRows& rows) {
  BlockForEach(stream, rows.chunks(), [=] __device__(int64_t chunk) { CountChunk(rows, chunk); });
  WarpForEach(stream, rows.experts, [=] __device__(int64_t expert) {
    const int count = SumUpInPlace(rows.counts + expert * rows.chunks(), rows.chunks());
    if (Lane() == 0) rows.starts[expert] = count;
  });
  WarpForEach(stream, 1, [=] __device__(int64_t) {
    const int count = SumUpInPlace(rows.starts, rows.experts);
    assert(count <= rows.most_rows);
    if (Lane() == 0) rows.starts[rows.experts] = count;
  });
  ThreadForEach(stream, rows.all_choices(), [=] __device__(int64_t choice) {
    const int64_t expert = HeldExpertOf(rows, choice);
    if (expert == kNotHeld) return;
    const int row = rows.starts[expert] +
                    rows.counts[expert * rows.chunks() + choice / SortedRows::kChunk] +
                    rows.row_of[choice];
    rows.row_of[choice] = row;
    rows.choice_of[row] = choice;
  });
}

}  // namespace partita::cuda
