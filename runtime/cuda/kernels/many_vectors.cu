#include <type_traits>

#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/many_vectors.h"
#include "runtime/cuda/kernels/optimizer.h"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

template <int kSize>
using SizeOfPack = std::integral_constant<int, kSize>;

// A block calls visit(vector, position, SizeOfPack) for a chunk's packs, and for loose elements.
template <int kSize, typename Visitor>
__device__ void ForEachInChunk(const ChunkedVectors& vectors, int64_t chunk, const Visitor& visit) {
  int vector = 0;
  for (int stride = ChunkedVectors::kMost / 2; stride > 0; stride /= 2) {
    const int next = vector + stride;
    if (next < vectors.count && vectors.first_chunks[next] <= chunk) vector = next;
  }
  const int64_t begin = (chunk - vectors.first_chunks[vector]) * ChunkedVectors::kChunkSize;
  const int64_t end = scalar::Min(begin + ChunkedVectors::kChunkSize, vectors.sizes[vector]);
#pragma unroll 1
  for (int64_t pack = begin / kSize + threadIdx.x; pack < end / kSize; pack += kBlockSize) {
    visit(vector, pack, SizeOfPack<kSize>());
  }
  if (threadIdx.x < end % kSize) visit(vector, end - 1 - threadIdx.x, SizeOfPack<1>());
}

template <int kState>
struct UpdateOfChunks {
  using Step = std::conditional_t<kState == 3, AdamWStep<float>, SgdStep<float>>;

  ChunkedVectors vectors;
  const Step* shared_step;
  DType gradient_type;
  DType copy_type;
  void* state[ChunkedVectors::kMost][kState];
  const void* gradients[ChunkedVectors::kMost];
  void* copies[ChunkedVectors::kMost];  // Or nulls.

  __device__ void operator()(int64_t chunk) const {
    const Step step = *shared_step;
    ForEachInChunk<4>(vectors, chunk, [&](int vector, int64_t position, auto size) {
      constexpr int kSize = decltype(size)::value;
      float values[kState][kSize];
      float gradient[kSize];
#pragma unroll
      for (int s = 0; s < kState; ++s) LoadFloatsAs<float>(state[vector][s], position, values[s]);
      LoadFloats({gradients[vector], gradient_type}, position, gradient);
      if (step.applies) {
#pragma unroll
        for (int e = 0; e < kSize; ++e) {
          if constexpr (kState == 1) step.Update(values[0][e], gradient[e]);
          if constexpr (kState == 2) step.Update(values[0][e], values[1][e], gradient[e]);
          if constexpr (kState == 3)
            step.Update(values[0][e], values[1][e], values[2][e], gradient[e]);
        }
      }
#pragma unroll
      for (int s = 0; s < kState; ++s) StoreFloatsAs<float>(state[vector][s], position, values[s]);
      if (copies[vector] != nullptr) StoreFloats({copies[vector], copy_type}, position, values[0]);
    });
  }
};

template <int kState>
void FusedUpdateAs(const Operands& operands, const ChunkedVectors& vectors, UpdateRule rule) {
  using Update = UpdateOfChunks<kState>;
  Update update = {vectors, LaunchStep<typename Update::Step>(operands, 0, rule.decay),
                   operands.in[2 + kState].dtype, operands.out[kState].dtype};
  void* const* out = operands.all_out;
  for (int v = 0; v < vectors.count; ++v) {
    for (void*& state : update.state[v]) state = *out++;
    if (rule.copies) update.copies[v] = *out++;
    update.gradients[v] = operands.all_in[2 + v * (kState + 1) + kState];
  }
  BlockForEach(operands.stream, vectors.chunks, update);
}

// In float64, as the square of a finite gradient may be too large for float32.
struct SquaresOfChunks {
  ChunkedVectors vectors;
  int64_t blocks;
  double* block_sums;
  DType dtype;
  const void* data[ChunkedVectors::kMost];

  __device__ void operator()(int64_t block) const {
    double sum[1] = {};
    for (int64_t chunk = block; chunk < vectors.chunks; chunk += blocks) {
      ForEachInChunk<8>(vectors, chunk, [&](int vector, int64_t position, auto size) {
        float values[decltype(size)::value];
        LoadFloats({data[vector], dtype}, position, values);
#pragma unroll
        for (const double value : values) sum[0] += value * value;
      });
    }
    TeamSums(sum, kBlockSize);
    if (threadIdx.x == 0) block_sums[block] = sum[0];
  }
};

}  // namespace

void LaunchFusedUpdate(const Operands& operands, const ChunkedVectors& vectors, UpdateRule rule) {
  if (rule.state == 1) return FusedUpdateAs<1>(operands, vectors, rule);
  if (rule.state == 2) return FusedUpdateAs<2>(operands, vectors, rule);
  FusedUpdateAs<3>(operands, vectors, rule);
}

void LaunchFusedSquares(const Operands& operands, const ChunkedVectors& vectors, int64_t blocks) {
  auto* block_sums = static_cast<double*>(operands.workspace);
  SquaresOfChunks squares = {vectors, blocks, block_sums, operands.in[1].dtype};
  std::copy_n(operands.all_in + 1, vectors.count, squares.data);
  BlockForEach(operands.stream, blocks, squares);

  const auto* before = static_cast<const double*>(operands.in[0].data);
  auto* after = static_cast<double*>(operands.out[0].data);
  BlockForEach(operands.stream, 1, [=] __device__(int64_t) {
    double sum[1] = {};
    for (int64_t block = threadIdx.x; block < blocks; block += kBlockSize) {
      sum[0] += block_sums[block];
    }
    TeamSums(sum, kBlockSize);
    if (threadIdx.x == 0) *after = *before + sum[0];
  });
}

}  // namespace partita::cuda
