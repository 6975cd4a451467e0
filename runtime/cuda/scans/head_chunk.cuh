#pragma once

// One chunk of one head of linear attention, and where its operands and its workspace lie.
// runtime/cpu/linear_attention_chunk.h explains the letters. Here the delta rule's triangular
// system is solved once, for N = M (I + rates M)^-1, so that a chunk's turn needs only products:
//   R = R0 - N rates R0, where R0 = V - (a K) S;  and likewise  dU = dU0 - N' rates dU0.

#include <cstdint>

#include "runtime/cuda/scans/block_product.cuh"
#include "runtime/cuda/scans/launchers.h"

namespace partita::cuda {

inline constexpr int kChunkTokens = LinearAttentionGpuLayout::kChunk;
inline constexpr int kChunkSquare = LinearAttentionGpuLayout::kSquare;
static_assert(kChunkTokens == kProductTile);

struct LinearAttentionJob {
  LinearAttentionDescription sizes;
  LinearAttentionGpuLayout layout;
  TokenLinks links;
  In queries;
  In keys;
  In values;
  const float* log_decays;
  const float* rates;
  In dy;
  Out result;  // Or the values' gradient.
  float* of_log_decays;
  float* of_rates;
  float* workspace;

  PARTITA_HOST_DEVICE int64_t items() const { return sizes.batch * sizes.heads() * layout.chunks; }
  __device__ float* ScratchOf(int64_t worker) const {
    return workspace + layout.scratch + worker * layout.scratch_floats;
  }
};

struct HeadChunk {
  // Items count the chunks of each head of each row. What is shaped as the values or as a state is
  // seen from `first_column` on.
  __device__ HeadChunk(const LinearAttentionJob& job, int64_t item, int first_column = 0)
      : job(job),
        item(item),
        index(item % job.layout.chunks),
        first_column(first_column),
        heads(job.sizes.heads()),
        key_width(job.sizes.key_width),
        value_width(job.sizes.value_width),
        decays(job.sizes.decays) {
    const int64_t head = item / job.layout.chunks % heads;
    const int64_t left = job.sizes.length - index * kChunkTokens;
    rows = left < kChunkTokens ? left : kChunkTokens;
    token = item / job.layout.chunks / heads * job.sizes.length + index * kChunkTokens;
    rate_place = token * heads + head;
    key_place = (token * job.sizes.key_heads + head / job.sizes.group) * key_width;
  }

  __device__ bool per_channel() const { return decays > 1; }
  __device__ void Multiply(const ProductSum& sum) const {
    BlockProduct(sum, job.values.dtype == DType::kBFloat16);
  }

  __device__ WeighedMatrix AsKeys(In all) const {
    return {all, key_place, static_cast<int>(job.sizes.key_heads * key_width)};
  }
  __device__ WeighedMatrix AsValues(In all) const {
    return {all, rate_place * value_width + first_column, heads * value_width};
  }
  __device__ In Floats(int64_t place) const { return {job.workspace + place, DType::kFloat32}; }

  __device__ WeighedMatrix Queries() const { return AsKeys(job.queries); }
  __device__ WeighedMatrix Keys() const { return AsKeys(job.keys); }
  __device__ WeighedMatrix Values() const { return AsValues(job.values); }
  __device__ WeighedMatrix Result() const { return AsValues({job.result.data, job.result.dtype}); }
  __device__ WeighedMatrix OfResult() const { return AsValues(job.dy); }
  __device__ WeighedMatrix Residuals() const {
    return job.sizes.delta ? AsValues(Floats(job.layout.residuals)) : Values();
  }
  __device__ WeighedMatrix Written() const { return Residuals().Times(Rates()); }
  __device__ WeighedMatrix OfWritten() const {
    return AsValues(Floats(job.layout.write_gradients));
  }

  // `place` is that of the states or of their gradients.
  __device__ float* StateData(int64_t place, int chunks_on = 0) const {
    return job.workspace + place + (item + chunks_on) * key_width * value_width + first_column;
  }
  __device__ WeighedMatrix State(int chunks_on = 0) const {
    return WeighedMatrix::Of(StateData(job.layout.states, chunks_on), value_width);
  }
  __device__ WeighedMatrix OfNextState(int chunks_on = 0) const {
    return WeighedMatrix::Of(StateData(job.layout.state_gradients, chunks_on), value_width);
  }
  __device__ float* corrections() const {
    return job.workspace + job.layout.corrections + item * kChunkSquare;
  }

  // Each is [tokens, decays], but the last is a square, and only there unless per_channel().
  __device__ float* own_decays() const {
    return job.workspace + job.layout.tables + item * job.layout.table_floats;
  }
  __device__ float* from_start() const { return own_decays() + kChunkTokens * decays; }
  __device__ float* to_end() const { return from_start() + kChunkTokens * decays; }
  __device__ float* between() const { return to_end() + kChunkTokens * decays; }

  __device__ ElementWeights Rates() const { return {job.rates + rate_place, heads}; }
  __device__ ElementWeights FromStart() const { return {from_start(), decays, per_channel()}; }
  __device__ ElementWeights ToEnd() const { return {to_end(), decays, per_channel()}; }
  // For the rows of a state.
  __device__ ElementWeights WholeDecay() const {
    return {from_start() + (rows - 1) * decays, per_channel()};
  }
  // A square that FindPairs wrote, or the gradient of one.
  __device__ WeighedMatrix Pairs(const float* square) const {
    const WeighedMatrix plain = WeighedMatrix::Of(square, kChunkTokens);
    return per_channel() ? plain : plain.Times({between(), kChunkTokens, 1});
  }

  const LinearAttentionJob& job;
  const int64_t item;
  const int64_t index;  // In its row.
  const int first_column;
  const int heads;
  const int key_width;
  const int value_width;
  const int decays;
  int rows;
  int64_t token;
  int64_t rate_place;
  int64_t key_place;
};

// The gradients that need only one chunk, once the states and their gradients are known.
void LaunchChunkGradients(cudaStream_t stream, const LinearAttentionJob& job);

}  // namespace partita::cuda
