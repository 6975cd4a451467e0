#include <cmath>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/logit_row.cuh"
#include "runtime/cuda/kernels/split_cross_entropy.h"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

// Where the row's label is among this rank's classes, or -1.
__device__ int HeldLabel(const CrossEntropyShape& shape, const int64_t* labels, int64_t row) {
  const int64_t label = labels[row];
  const bool held = label >= shape.first_class && label < shape.first_class + shape.classes;
  return held ? label - shape.first_class : -1;
}

template <typename T, int kSize>
struct MaximaOfRows {
  int width;
  const void* values;
  Out maxima;

  __device__ void operator()(int64_t row) const {
    float most[1] = {-INFINITY};
    LogitRow<T, kSize, kBlockSize>(values, row * width, width).Read([&]<typename P>(const P& pack) {
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) most[0] = scalar::Max(most[0], pack[e]);
    });
    TeamReduce(most, kBlockSize, [](float a, float b) { return scalar::Max(a, b); });
    if (threadIdx.x == 0) Store(maxima, row, most[0]);
  }
};

template <typename T, int kSize>
struct SplitSumsOfRows {
  CrossEntropyShape shape;
  const void* all_logits;
  const int64_t* labels;
  const float* shifts;
  float* sum_exp;
  float* target;

  __device__ void operator()(int64_t row) const {
    const LogitRow<T, kSize, kBlockSize> logits(all_logits, row * shape.classes, shape.classes);
    const float shift = shifts[row];
    float sums[2] = {};  // Of the shifted logits' exponentials, and of themselves.
    logits.Read([&]<typename P>(const P& pack) {
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        sums[0] += QuickExp(pack[e] - shift);
        sums[1] += pack[e] - shift;
      }
    });
    TeamSums(sums, kBlockSize);
    if (threadIdx.x != 0) return;
    // A weight of 0 must not meet a logit that is masked with -inf.
    const int label = HeldLabel(shape, labels, row);
    float total = shape.base_weight != 0 ? shape.base_weight * sums[1] : 0.0F;
    if (label >= 0 && shape.label_weight != 0)
      total += shape.label_weight * (logits[label] - shift);
    sum_exp[row] = sums[0];
    target[row] = total;
  }
};

template <typename T, int kSize>
struct SplitSlopesOfRows {
  CrossEntropyShape shape;
  const void* all_logits;
  const int64_t* labels;
  const float* shifts;
  const float* d_sum_exp;
  const float* d_target;
  void* all_slopes;

  __device__ void operator()(int64_t row) const {
    const LogitSlope slope = {shifts[row], d_sum_exp[row], -d_target[row] * shape.base_weight,
                              -d_target[row] * shape.label_weight, HeldLabel(shape, labels, row)};
    LogitRow<T, kSize, kBlockSize>(all_logits, row * shape.classes, shape.classes)
        .WriteSlopes(slope, all_slopes);
  }
};

const float* FloatInput(const Operands& operands, int input) {
  return static_cast<const float*>(operands.in[input].data);
}

}  // namespace

void LaunchRowMaxima(const Operands& operands, int64_t rows, int width) {
  WithFullPack(operands.in[0].dtype, [&]<typename T, int kSize>(Pack<T, kSize>) {
    BlockForEach(operands.stream, rows,
                 MaximaOfRows<T, kSize>{width, operands.in[0].data, operands.out[0]});
  });
}

void LaunchSplitCrossEntropySums(const Operands& operands, const CrossEntropyShape& shape) {
  WithFullPack(operands.in[0].dtype, [&]<typename T, int kSize>(Pack<T, kSize>) {
    BlockForEach(operands.stream, shape.rows,
                 SplitSumsOfRows<T, kSize>{
                     shape, operands.in[0].data, static_cast<const int64_t*>(operands.in[1].data),
                     FloatInput(operands, 2), static_cast<float*>(operands.out[0].data),
                     static_cast<float*>(operands.out[1].data)});
  });
}

void LaunchSplitCrossEntropyGrad(const Operands& operands, const CrossEntropyShape& shape) {
  WithFullPack(operands.in[0].dtype, [&]<typename T, int kSize>(Pack<T, kSize>) {
    BlockForEach(operands.stream, shape.rows,
                 SplitSlopesOfRows<T, kSize>{shape, operands.in[0].data,
                                             static_cast<const int64_t*>(operands.in[1].data),
                                             FloatInput(operands, 2), FloatInput(operands, 3),
                                             FloatInput(operands, 4), operands.out[0].data});
  });
}

}  // namespace partita::cuda
