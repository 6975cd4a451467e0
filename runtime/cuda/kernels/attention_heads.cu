#include "runtime/cuda/kernels/attention_heads.h"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"

namespace partita::cuda {
namespace {

// Where an element of the copy lies in the operand, or -1 for padding.
__device__ int64_t OperandOffset(const HeadMatrices& shape, const HeadRound& round, int64_t at) {
  const int64_t column = at % shape.columns;
  const int64_t row = at / shape.columns % shape.rows;
  const int64_t matrix = at / shape.columns / shape.rows;
  const int64_t position = row / shape.group;
  if (column >= shape.width || position >= shape.positions) return -1;
  const int64_t item = round.first_item + matrix / round.heads;
  const int64_t head = (round.first_head + matrix % round.heads) * shape.group + row % shape.group;
  return (item * shape.positions + position) * shape.pitch + head * shape.width + column;
}

// A pitch is a whole number of heads, so packs that divide the width are aligned.
template <typename P>
void GatherHeadsAs(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                   const P* operand, P* copy) {
  const int64_t packs = round.count() * shape.rows * shape.columns / P::kSize;
  ThreadForEach(stream, packs, [=] __device__(int64_t pack) {
    const int64_t offset = OperandOffset(shape, round, pack * P::kSize);
    P values = {};
    if (offset >= 0) values = operand[offset / P::kSize];
    copy[pack] = values;
  });
}

template <typename P>
void ScatterHeadsAs(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                    const float* copy, float scale, const float* row_factors, P* operand) {
  const int64_t packs = round.count() * shape.rows * shape.columns / P::kSize;
  ThreadForEach(stream, packs, [=] __device__(int64_t pack) {
    const int64_t offset = OperandOffset(shape, round, pack * P::kSize);
    if (offset < 0) return;
    const auto sums = reinterpret_cast<const Pack<float, P::kSize>*>(copy)[pack];
    float factor = scale;
    if (row_factors != nullptr) factor *= row_factors[pack * P::kSize / shape.columns];
    P values;
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) values.Set(e, sums[e] * factor);
    operand[offset / P::kSize] = values;
  });
}

}  // namespace

void LaunchGatherHeads(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                       In operand, void* copy) {
  WithPack(operand.dtype, PackSize(operand.dtype, shape.width), [&]<typename P>(P) {
    GatherHeadsAs(stream, shape, round, static_cast<const P*>(operand.data), static_cast<P*>(copy));
  });
}

void LaunchScatterHeads(cudaStream_t stream, const HeadMatrices& shape, const HeadRound& round,
                        const float* copy, float scale, const float* row_factors, Out operand) {
  WithPack(operand.dtype, PackSize(operand.dtype, shape.width), [&]<typename P>(P) {
    ScatterHeadsAs(stream, shape, round, copy, scale, row_factors, static_cast<P*>(operand.data));
  });
}

}  // namespace partita::cuda
