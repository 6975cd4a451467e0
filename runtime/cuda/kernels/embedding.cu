// The positions are sorted by row, and the first of each run adds up the run, so there are no
// atomics. A run may be the whole batch, as of padding, so groups within one are added up first.

#include "runtime/cuda/kernels/embedding.h"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/sorted_positions.cuh"

namespace partita::cuda {
namespace {

constexpr int64_t kGroupSlots = 32;

int64_t GroupSumsBytes(const GatherShape& shape) {
  return shape.indices / kGroupSlots * shape.data.inner * sizeof(float);
}

template <typename P>
__device__ void AddSlots(const SortedPositions& sorted, const P* column, int64_t packs,
                         int64_t begin, int64_t end, float (&sums)[P::kSize]) {
#pragma unroll 4
  for (int64_t slot = begin; slot < end; ++slot) {
    const P term = column[sorted.positions[slot] * packs];
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) sums[e] += term[e];
  }
}

template <typename P>
void AddRunsAs(cudaStream_t stream, const SortedPositions& sorted, const P* dy, int64_t width,
               void* group_sums, Out table) {
  const int64_t packs = width / P::kSize;
  ThreadForEach(stream, sorted.count / kGroupSlots * packs, [=] __device__(int64_t i) {
    const int64_t first = i / packs * kGroupSlots;
    const int64_t row = sorted.TargetAt(first);
    if (row == kNowhere || row != sorted.TargetAt(first + kGroupSlots - 1)) return;
    float sums[P::kSize] = {};
    AddSlots(sorted, dy + i % packs, packs, first, first + kGroupSlots, sums);
    StoreFloatsAs<float>(group_sums, i, sums);
  });

  ThreadForEach(stream, sorted.count * packs, [=] __device__(int64_t i) {
    const int64_t begin = i / packs;
    const int64_t pack = i % packs;
    const int64_t row = sorted.TargetAt(begin);
    if (row == kNowhere || (begin > 0 && sorted.TargetAt(begin - 1) == row)) return;
    int64_t end = begin + 1;
    if (end < sorted.count && sorted.TargetAt(end) == row) {
      end = sorted.Find(end, sorted.count, row + 1, 0);
    }
    const int64_t groups_begin =
        scalar::Min((begin + kGroupSlots - 1) / kGroupSlots * kGroupSlots, end);
    const int64_t groups_end = scalar::Max(end / kGroupSlots * kGroupSlots, groups_begin);
    float sums[P::kSize] = {};
    float terms[P::kSize];
    AddSlots(sorted, dy + pack, packs, begin, groups_begin, sums);
#pragma unroll 4
    for (int64_t slot = groups_begin; slot < groups_end; slot += kGroupSlots) {
      LoadFloatsAs<float>(group_sums, slot / kGroupSlots * packs + pack, terms);
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) sums[e] += terms[e];
    }
    AddSlots(sorted, dy + pack, packs, groups_end, end, sums);
    LoadFloats({table.data, table.dtype}, row * packs + pack, terms);
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) sums[e] += terms[e];
    StoreFloats(table, row * packs + pack, sums);
  });
}

}  // namespace

int64_t EmbeddingGradWorkspaceBytes(const GatherShape& shape) {
  return GroupSumsBytes(shape) + ScatterWorkspaceBytes(shape.indices);
}

void LaunchEmbeddingGrad(const Operands& operands, const GatherShape& shape, bool into) {
  constexpr const char* kDoing = "starting an embedding's gradient";
  cudaStream_t stream = operands.stream;
  const In dy = operands.in[into ? 1 : 0];
  const Out table = operands.out[0];
  const int64_t bytes = shape.data.size() * SizeOf(table.dtype);
  if (!into) {
    Check(cudaMemsetAsync(table.data, 0, bytes, stream), kDoing);
  } else if (operands.in[0].data != table.data) {
    Check(cudaMemcpyAsync(table.data, operands.in[0].data, bytes, cudaMemcpyDeviceToDevice, stream),
          kDoing);
  }
  const SortedPositions sorted =
      SortByRow(stream, shape, operands.in[into ? 2 : 1],
                static_cast<char*>(operands.workspace) + GroupSumsBytes(shape));
  WithFullPack(dy.dtype, [&](auto pack) {
    AddRunsAs(stream, sorted, static_cast<const decltype(pack)*>(dy.data), shape.data.inner,
              operands.workspace, table);
  });
}

}  // namespace partita::cuda
