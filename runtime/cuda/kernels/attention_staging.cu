#include <cmath>

#include "runtime/cuda/kernels/attention_staging.h"
#include "runtime/cuda/kernels/reduce.cuh"

namespace partita::cuda {
namespace {

// cuDNN does not say what becomes of a query whose scores are all minus infinity, and the lowest
// finite bias overflows in its base-2 exponent. So it gets kLowestDnnBias or this, which both
// 16-bit types hold exactly. A log-sum-exp near the second shows a query that saw nothing.
constexpr float kMaskedBias = -61440;
constexpr float kBlindBelow = (kLowestDnnBias + kMaskedBias) / 2;

// From an offset in [batch, queries, heads] to one in [batch, heads, queries].
__device__ int64_t StatsOffset(const AttentionShape& shape, int64_t row) {
  const int64_t position = row / shape.query_heads;
  const int64_t matrix = position / shape.queries * shape.query_heads + row % shape.query_heads;
  return matrix * shape.queries + position % shape.queries;
}

void StageLengths(cudaStream_t stream, const AttentionShape& shape,
                  const AttentionStaging& staging) {
  ThreadForEach(stream, shape.batch, [=] __device__(int64_t item) {
    staging.query_lengths[item] = shape.queries;
    staging.key_lengths[item] = staging.keys;
  });
}

void StageBias(cudaStream_t stream, const AttentionShape& shape, In bias,
               const AttentionStaging& staging) {
  ThreadForEach(stream, staging.BiasCount(), [=] __device__(int64_t at) {
    const int64_t j = at % staging.bias_pitch;
    int64_t row = at / staging.bias_pitch;
    int64_t source = j * shape.bias_strides[3];
    for (int d = 2; d >= 0; --d) {
      source += row % staging.bias_extents[d] * shape.bias_strides[d];
      row /= staging.bias_extents[d];
    }
    const float value = j < staging.keys ? Load(bias, source) : -INFINITY;
    Store(staging.bias, at, value == -INFINITY ? kMaskedBias : scalar::Max(value, kLowestDnnBias));
    // Tiles that causality masks whole may be skipped.
    if (staging.dbias.data != nullptr) Store(staging.dbias, at, 0.0F);
  });
}

// Against a log-sum-exp of 0, all the probabilities of a query that saw nothing are 0.
void StageStats(cudaStream_t stream, const AttentionShape& shape, const float* lse, float* stats) {
  ThreadForEach(stream, shape.rows(), [=] __device__(int64_t row) {
    const bool blind = shape.has_bias && lse[row] < kBlindBelow;
    stats[StatsOffset(shape, row)] = blind ? 0.0F : lse[row];
  });
}

// A sink takes its probability from the keys, so their weighted sum shrinks by one factor.
void AddSinks(const AttentionOperands& operands, const AttentionShape& shape) {
  const float* sinks = operands.sinks;
  const Out out = operands.out;
  auto* lse = static_cast<float*>(operands.lse.data);
  WarpForEach(operands.stream, shape.rows(), [=] __device__(int64_t row) {
    const float sink = sinks[row % shape.query_heads];
    if (sink == -INFINITY) return;
    // Only the lane that overwrites it reads it.
    const float of_keys = WarpSum(Lane() == 0 ? lse[row] : 0.0F);
    const float factor = 1 / (1 + std::exp(sink - of_keys));
    const int64_t first = row * shape.value_width;
    for (int64_t i = first + Lane(); i < first + shape.value_width; i += kWarpSize) {
      Store(out, i, factor * Load({out.data, out.dtype}, i));
    }
    if (Lane() != 0) return;
    lse[row] = fmaxf(of_keys, sink) + std::log1p(std::exp(-std::abs(of_keys - sink)));
  });
}

}  // namespace

void LaunchAttentionPrologue(const AttentionOperands& operands, const AttentionShape& shape,
                             const AttentionStaging& staging) {
  if (staging.query_lengths != nullptr) StageLengths(operands.stream, shape, staging);
  if (shape.has_bias) StageBias(operands.stream, shape, operands.bias, staging);
  if (operands.dout.data != nullptr) {
    StageStats(operands.stream, shape, static_cast<const float*>(operands.lse.data), staging.stats);
  }
}

void LaunchAttentionEpilogue(const AttentionOperands& operands, const AttentionShape& shape,
                             const AttentionStaging& staging) {
  const float* stats = staging.stats;
  const Out out = operands.out;
  const Out lse = operands.lse;
  ThreadForEach(operands.stream, shape.rows(), [=] __device__(int64_t row) {
    const float value = stats[StatsOffset(shape, row)];
    const bool blind = shape.has_bias && value < kBlindBelow;
    Store(lse, row, blind ? -INFINITY : value);
    for (int64_t i = 0; blind && i < shape.value_width; ++i) {
      Store(out, row * shape.value_width + i, 0.0F);
    }
  });
  if (operands.sinks != nullptr) AddSinks(operands, shape);
}

void LaunchStagedBiasGrad(const AttentionOperands& operands, const AttentionShape& shape,
                          const AttentionStaging& staging, const AxesReduction& sums,
                          void* workspace) {
  const In staged = {staging.dbias.data, staging.dbias.dtype};
  const int64_t keys = shape.keys;
  const auto term = [=] __device__(int64_t element, int64_t t) {
    const int64_t at = sums.kept(element) + sums.reduced(t);
    const int64_t j = at % keys;
    return j < staging.keys ? Load(staged, at / keys * staging.bias_pitch + j) : 0.0F;
  };
  Reduce<float>(operands.stream, sums.grid, Reduction::kSum, term, operands.dbias, workspace);
}

}  // namespace partita::cuda
