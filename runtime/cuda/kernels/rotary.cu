#include <cmath>

#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/kernels/rotary.h"

namespace partita::cuda {
namespace {

// One thread turns both packs of a pair, so y may be x.
template <typename P>
void RotaryAs(const Operands& operands, const Broadcast& broadcast, int64_t half, bool adjoint) {
  const auto* x = static_cast<const P*>(operands.in[0].data);
  const auto* cos = static_cast<const P*>(operands.in[1].data);
  const auto* sin = static_cast<const P*>(operands.in[2].data);
  auto* y = static_cast<P*>(operands.out[0].data);
  const int64_t apart = half / P::kSize;
  ThreadForEach(operands.stream, broadcast.count / 2 / P::kSize, [=] __device__(int64_t pair) {
    const int64_t low = pair / apart * apart + pair;
    const int64_t cos_at = broadcast.inputs[1](low * P::kSize) / P::kSize;
    const int64_t sin_at = broadcast.inputs[2](low * P::kSize) / P::kSize;
    const P xs[] = {x[low], x[low + apart]};
    const P cosines[] = {cos[cos_at], cos[cos_at + apart]};
    const P sines[] = {sin[sin_at], sin[sin_at + apart]};
    P ys[2];
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) {
      ys[0].Set(e, xs[0][e] * cosines[0][e] + xs[1][e] * (adjoint ? sines[1][e] : -sines[0][e]));
      ys[1].Set(e, xs[1][e] * cosines[1][e] + xs[0][e] * (adjoint ? -sines[0][e] : sines[1][e]));
    }
    y[low] = ys[0];
    y[low + apart] = ys[1];
  });
}

// A thread works out one pack's angles, and turns that pack in several heads.
template <typename P>
void RotaryAtAs(const Operands& operands, const TokenRotation& rotation) {
  constexpr int kHeadsOfThread = 8;
  const auto* x = static_cast<const P*>(operands.in[0].data);
  const auto* positions = static_cast<const int64_t*>(operands.in[1].data);
  const auto* frequencies = static_cast<const float*>(operands.in[2].data);
  auto* y = static_cast<P*>(operands.out[0].data);
  const int64_t apart = rotation.width / 2 / P::kSize;
  const int64_t runs = (rotation.heads + kHeadsOfThread - 1) / kHeadsOfThread;
  ThreadForEach(operands.stream, rotation.tokens * runs * apart, [=] __device__(int64_t item) {
    const int64_t pack = item % apart;
    const int64_t first_head = item / apart % runs * kHeadsOfThread;
    const int64_t token = item / apart / runs;
    const auto position = static_cast<float>(positions[token % rotation.positions]);
    float cosines[P::kSize];
    float sines[P::kSize];
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) {
      sincosf(position * frequencies[pack * P::kSize + e], &sines[e], &cosines[e]);
      cosines[e] *= rotation.amplitude;
      sines[e] *= rotation.adjoint ? -rotation.amplitude : rotation.amplitude;
    }
#pragma unroll 4
    for (int64_t head = first_head; head < first_head + kHeadsOfThread; ++head) {
      if (head >= rotation.heads) break;
      const int64_t low = (token * rotation.heads + head) * 2 * apart + pack;
      const P xs[] = {x[low], x[low + apart]};
      P ys[2];
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        ys[0].Set(e, xs[0][e] * cosines[e] - xs[1][e] * sines[e]);
        ys[1].Set(e, xs[1][e] * cosines[e] + xs[0][e] * sines[e]);
      }
      y[low] = ys[0];
      y[low + apart] = ys[1];
    }
  });
}

}  // namespace

void LaunchRotary(const Operands& operands, const Broadcast& broadcast, int64_t width,
                  bool adjoint) {
  const DType dtype = operands.in[0].dtype;
  WithPack(dtype, PackSize(dtype, width / 2),
           [&](auto pack) { RotaryAs<decltype(pack)>(operands, broadcast, width / 2, adjoint); });
}

void LaunchRotaryAt(const Operands& operands, const TokenRotation& rotation) {
  const DType dtype = operands.in[0].dtype;
  WithPack(dtype, PackSize(dtype, rotation.width / 2),
           [&](auto pack) { RotaryAtAs<decltype(pack)>(operands, rotation); });
}

}  // namespace partita::cuda
