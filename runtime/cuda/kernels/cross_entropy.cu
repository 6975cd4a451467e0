#include <algorithm>
#include <cfloat>
#include <cmath>

#include "runtime/cuda/kernels/cross_entropy.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

// Few and large blocks, so that the rows under way fit the L2 cache: 26 MB for GPT-2 on an H100.
constexpr int kLogitThreads = 512;
constexpr int kLogitBlocks = 2;  // On a multiprocessor.
constexpr int kLogitPacksInFlight = 4;

// Two instructions, where std::exp takes about eight. Its error grows only as its result vanishes.
__device__ inline float ExpOfNonPositive(float x) { return exp2f(x * 1.44269504088896341F); }

// Of the logits that a thread has seen so far.
struct RunningSoftmax {
  float most = -FLT_MAX;  // Finite, as logits that are masked with -inf may come first.
  float exponentials = 0;
  float logits = 0;

  __device__ void RaiseTo(float value) {
    const float raised = fmaxf(most, value);
    exponentials *= ExpOfNonPositive(most - raised);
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
      exponentials += ExpOfNonPositive(pack[e] - most);
      logits += pack[e];
    }
  }
};

// A logit's gradient is factor * exp(logit - most), less `base`, and less `labelled` for the label.
struct LogitSlope {
  float most;
  float factor;
  float base;
  float labelled;
  int label;

  template <typename P>
  __device__ P Of(const P& pack, int first_class) const {
    P result;
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) {
      const float wanted = label - first_class == e ? base + labelled : base;
      result.Set(e, factor * ExpOfNonPositive(pack[e] - most) - wanted);
    }
    return result;
  }
};

// A row may start anywhere. It is a few loose classes, whole packs, and a few more loose ones.
template <typename T, int kSize>
struct CrossEntropyOfRows {
  using P = Pack<T, kSize>;
  using Loose = Pack<T, 1>;
  static constexpr int kRound = kLogitPacksInFlight * kLogitThreads;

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

  // Calls visit(pack, its position) for this thread's share of one round.
  template <typename Visitor>
  __device__ static void ForEachPack(const void* data, int packs, int round, const Visitor& visit) {
    const int first = round * kRound + threadIdx.x;
    P held[kLogitPacksInFlight];
#pragma unroll
    for (int k = 0; k < kLogitPacksInFlight; ++k) {
      held[k] = LoadPackIf<P>(first + k * kLogitThreads < packs, data, first + k * kLogitThreads);
    }
#pragma unroll
    for (int k = 0; k < kLogitPacksInFlight; ++k) {
      if (first + k * kLogitThreads < packs) visit(held[k], first + k * kLogitThreads);
    }
  }

  __device__ void OneRow(int64_t row) const {
    const int64_t start = row * shape.pitch;
    const Loose* logits = all_logits + start;
    Loose* slopes = all_slopes + start;
    const int head = scalar::Min<int64_t>(-start & (kSize - 1), shape.classes);
    const int packs = (shape.classes - head) / kSize;
    const int rounds = (packs + kRound - 1) / kRound;
    const int thread = threadIdx.x;
    const int loose = thread < head ? thread : thread + packs * kSize;
    const int label = labels[row] >= 0 && labels[row] < shape.classes ? labels[row] : -1;
    const float weight = weights[row];
    // Before the barriers, after which its place may be written.
    const float labelled = thread == 0 && label >= 0 ? logits[label][0] : 0.0F;

    RunningSoftmax running;
    if (loose < shape.classes) running.Add(logits[loose]);
    for (int round = 0; round < rounds; ++round) {
      ForEachPack(logits + head, packs, round, [&](const P& pack, int) { running.Add(pack); });
    }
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
    // Backwards, as what was read last is the likeliest to be in the cache.
    for (int round = rounds - 1; round >= 0; --round) {
      ForEachPack(logits + head, packs, round, [&](const P& pack, int position) {
        reinterpret_cast<P*>(slopes + head)[position] = slope.Of(pack, head + position * kSize);
      });
    }
    if (loose < shape.classes) slopes[loose] = slope.Of(logits[loose], loose);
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
