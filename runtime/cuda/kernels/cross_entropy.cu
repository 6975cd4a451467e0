#include <algorithm>
#include <cfloat>
#include <cmath>

#include "runtime/cuda/kernels/cross_entropy.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/logit_row.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

// Few and large blocks, so that the rows under way fit the L2 cache: 26 MB for GPT-2 on an H100.
constexpr int kLogitThreads = 512;
constexpr int kLogitBlocks = 2;  // On a multiprocessor.

// Of the logits that a thread has seen so far.
struct RunningSoftmax {
  float most = -FLT_MAX;  // Finite, as logits that are masked with -inf may come first.
  float exponentials = 0;
  float logits = 0;

  __device__ void RaiseTo(float value) {
    const float raised = fmaxf(most, value);
    exponentials *= QuickExp(most - raised);
    most = raised;
  }

  template <typename P>
  __device__ void Add(const P& pack) {
    float largest = pack[0];
#pragma unroll
    for (int e = 1; e < P::kSize; ++e) largest = fmaxf(largest, pack[e]);
    RaiseTo(largest);
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) {
      exponentials += QuickExp(pack[e] - most);
      logits += pack[e];
    }
  }
};

template <typename T, int kSize>
struct CrossEntropyOfRows {
  using Loose = Pack<T, 1>;

  LogitRows shape;
  int64_t blocks;
  const Loose* all_logits;
  const int64_t* labels;
  const float* weights;
  Loose* all_slopes;
  float* sum_exp;
  float* target;

  __device__ void operator()(int64_t block) const {
    for (int64_t row = block; row < shape.rows; row += blocks) OneRow(row);
  }

  __device__ void OneRow(int64_t row) const {
    const LogitRow<T, kSize, kLogitThreads> logits(all_logits, row * shape.pitch, shape.classes);
    const int thread = threadIdx.x;
    const int label = labels[row] >= 0 && labels[row] < shape.classes ? labels[row] : -1;
    const float weight = weights[row];
    // Before the barriers, after which its place may be written.
    const float labelled = thread == 0 && label >= 0 ? logits[label] : 0.0F;

    RunningSoftmax running;
    logits.Read([&](const auto& pack) { running.Add(pack); });
    float most[1] = {running.most};
    TeamReduce<kLogitThreads>(most, kLogitThreads, [](float a, float b) { return fmaxf(a, b); });
    running.RaiseTo(most[0]);
    float sums[2] = {running.exponentials, running.logits};
    TeamSums<kLogitThreads>(sums, kLogitThreads);
    if (thread == 0) {
      float total = 0;
      if (label >= 0 && shape.label_weight != 0) total = shape.label_weight * (labelled - most[0]);
      if (shape.base_weight != 0) total += shape.base_weight * (sums[1] - shape.classes * most[0]);
      sum_exp[row] = sums[0];
      target[row] = total;
    }

    const LogitSlope slope = {most[0], weight / sums[0], weight * shape.base_weight,
                              weight * shape.label_weight, label};
    logits.WriteSlopes(slope, all_slopes);
    Loose* slopes = all_slopes + row * shape.pitch;
    for (int i = shape.classes + thread; i < shape.pitch; i += kLogitThreads) slopes[i].Set(0, 0);
  }
};

template <typename T, int kSize>
void FusedCrossEntropyAs(Pack<T, kSize>, const Operands& operands, const LogitRows& rows,
                         int64_t blocks) {
  LaunchTeams<kLogitThreads, kLogitBlocks>(
      operands.stream, blocks,
      CrossEntropyOfRows<T, kSize>{
          rows, blocks, static_cast<const Pack<T, 1>*>(operands.in[0].data),
          static_cast<const int64_t*>(operands.in[1].data),
          static_cast<const float*>(operands.in[2].data),
          static_cast<Pack<T, 1>*>(operands.out[0].data), static_cast<float*>(operands.out[1].data),
          static_cast<float*>(operands.out[2].data)});
}

}  // namespace

void LaunchFusedCrossEntropy(const Operands& operands, const LogitRows& rows, int multiprocessors) {
  const int64_t blocks = std::min<int64_t>(rows.rows, kLogitBlocks * multiprocessors);
  WithFullPack(operands.in[0].dtype,
               [&](auto pack) { FusedCrossEntropyAs(pack, operands, rows, blocks); });
}

}  // namespace partita::cuda
