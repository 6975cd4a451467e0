// Neighbouring threads take neighbouring packs of channels.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/scans/launchers.h"

namespace partita::cuda {
namespace {

// The result from the input, or the input's gradient from the result's. An item is one pack of a
// strip of tokens, whose rows the cache serves again for each tap.
template <typename P>
struct ConvolveStrips {
  static constexpr int kStrip = 8;
  using Weights = Pack<float, P::kSize>;

  CausalConvDescription sizes;
  TokenLinks links;
  const P* from;
  const Weights* weights;  // [taps, packs]
  P* to;

  __device__ void operator()(int64_t item) const {
    const int64_t packs = sizes.channels / P::kSize;
    const int64_t pack = item % packs;
    const int64_t step = (sizes.backward ? packs : -packs) * sizes.dilation;
    const int64_t first = item / packs * kStrip;
    for (int64_t token = first; token < first + kStrip && token < sizes.tokens(); ++token) {
      const int64_t taps =
          sizes.backward ? sizes.TapsAhead(links, token) : sizes.TapsBack(links, token);
      float sums[P::kSize] = {};
      for (int64_t lag = 0; lag < taps; ++lag) {
        const P values = from[token * packs + pack + lag * step];
        const Weights weight = weights[(sizes.taps - 1 - lag) * packs + pack];
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) sums[i] += values[i] * weight[i];
      }
      P result;
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) result.Set(i, sums[i]);
      to[token * packs + pack] = result;
    }
  }
};

// An item is one pack of one tap, over a part of the tokens.
template <typename P>
struct SumTapProducts {
  using Sums = Pack<float, P::kSize>;

  CausalConvDescription sizes;
  TokenLinks links;
  const P* x;
  const P* dy;
  Sums* parts;  // [parts, taps, packs]

  __device__ void operator()(int64_t item) const {
    constexpr int kTokens = CausalConvGpuLayout::kPartTokens;
    const int64_t packs = sizes.channels / P::kSize;
    const int64_t pack = item % packs;
    const int64_t back = (sizes.taps - 1 - item / packs % sizes.taps) * sizes.dilation;
    const int64_t first = item / packs / sizes.taps * kTokens;
    Sums sums = {};
    for (int64_t token = first; token < first + kTokens && token < sizes.tokens(); ++token) {
      if (links.Before(token, back) < back) continue;
      const P earlier = x[(token - back) * packs + pack];
      const P gradient = dy[token * packs + pack];
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sums.elements[i] += earlier[i] * gradient[i];
    }
    parts[item] = sums;
  }
};

}  // namespace

void LaunchCausalConv(const Operands& operands, const CausalConvDescription& sizes) {
  const CausalConvGpuLayout layout(sizes);
  const TokenLinks links = sizes.LinksOf(operands.all_in);
  const In x = operands.in[CausalConvDescription::kInput];
  const In weight = operands.in[CausalConvDescription::kWeight];
  const In dy = operands.in[sizes.result_gradient_input()];
  float* by_tap = static_cast<float*>(operands.workspace) + layout.weight;
  float* parts = static_cast<float*>(operands.workspace) + layout.weight_parts;
  ThreadForEach(operands.stream, sizes.taps * sizes.channels, [=] __device__(int64_t at) {
    by_tap[at] = Load(weight, at % sizes.channels * sizes.taps + at / sizes.channels);
  });
  WithPack(x.dtype, PackSize(x.dtype, sizes.channels), [&](auto pack) {
    using P = decltype(pack);
    using Strips = ConvolveStrips<P>;
    using Floats = Pack<float, P::kSize>;
    const int64_t packs = sizes.channels / P::kSize;
    const int64_t strips = (sizes.tokens() + Strips::kStrip - 1) / Strips::kStrip;
    ThreadForEach(
        operands.stream, strips * packs,
        Strips{sizes, links, static_cast<const P*>(sizes.backward ? dy.data : x.data),
               reinterpret_cast<const Floats*>(by_tap), static_cast<P*>(operands.out[0].data)});
    if (!sizes.backward) return;
    ThreadForEach(
        operands.stream, layout.parts * sizes.taps * packs,
        SumTapProducts<P>{sizes, links, static_cast<const P*>(x.data),
                          static_cast<const P*>(dy.data), reinterpret_cast<Floats*>(parts)});
  });
  if (!sizes.backward) return;
  LaunchSumOfParts(operands.stream, {parts, layout.parts, sizes.taps, sizes.channels},
                   operands.out[CausalConvDescription::kWeight]);
}

}  // namespace partita::cuda
