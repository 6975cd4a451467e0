#pragma once

// What the kernels share in which a block takes a row of logits.

#include <cstdint>

#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/quick_exp.cuh"

namespace partita::cuda {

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
      result.Set(e, factor * QuickExp(pack[e] - most) - wanted);
    }
    return result;
  }
};

// A row may start anywhere. It is a few loose classes, whole packs, and a few more loose ones. Each
// of a block's `kThreads` threads has the same share of it in every pass.
template <typename T, int kSize, int kThreads>
class LogitRow {
 public:
  __device__ LogitRow(const void* all_logits, int64_t start, int classes)
      : logits_(static_cast<const Loose*>(all_logits) + start),
        start_(start),
        classes_(classes),
        head_(scalar::Min<int64_t>(-start & (kSize - 1), classes)),
        packs_((classes - head_) / kSize) {}

  __device__ float operator[](int at) const { return logits_[at][0]; }

  // Calls visit(pack) for this thread's share, with packs of either size.
  template <typename Visitor>
  __device__ void Read(const Visitor& visit) const {
    if (OwnLoose() < classes_) visit(logits_[OwnLoose()]);
    for (int round = 0; round < Rounds(); ++round) {
      ForEachPack(round, [&](const P& pack, int) { visit(pack); });
    }
  }

  // The slopes lie as the logits do, and may be the same array.
  __device__ void WriteSlopes(const LogitSlope& slope, void* all_slopes) const {
    Loose* slopes = static_cast<Loose*>(all_slopes) + start_;
    // Backwards, as what was read last is the likeliest to be in the cache.
    for (int round = Rounds() - 1; round >= 0; --round) {
      ForEachPack(round, [&](const P& pack, int position) {
        StorePackInPassing(slopes + head_, position, slope.Of(pack, head_ + position * kSize));
      });
    }
    const int loose = OwnLoose();
    if (loose < classes_) slopes[loose] = slope.Of(logits_[loose], loose);
  }

 private:
  using P = Pack<T, kSize>;
  using Loose = Pack<T, 1>;
  static constexpr int kPacksInFlight = 4;
  static constexpr int kRound = kPacksInFlight * kThreads;

  __device__ int Rounds() const { return (packs_ + kRound - 1) / kRound; }
  __device__ int OwnLoose() const {
    const int thread = threadIdx.x;
    return thread < head_ ? thread : thread + packs_ * kSize;
  }

  // Calls visit(pack, its position) for this thread's share of one round.
  template <typename Visitor>
  __device__ void ForEachPack(int round, const Visitor& visit) const {
    const int first = round * kRound + threadIdx.x;
    P held[kPacksInFlight];
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      held[k] = LoadPackIf<P>(first + k * kThreads < packs_, logits_ + head_, first + k * kThreads);
    }
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      if (first + k * kThreads < packs_) visit(held[k], first + k * kThreads);
    }
  }

  const Loose* logits_;
  int64_t start_;
  int classes_;
  int head_;
  int packs_;
};

}  // namespace partita::cuda
