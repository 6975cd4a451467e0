#include "runtime/cpu/simd/channels.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/channels.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// With a count that the compiler knows, or else 0.
template <int kCount>
HWY_INLINE void WeighSomeTaps(Taps taps, ConstTile weights, Floats to) {
  const int64_t size = taps.channels;
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec sum = Splat(0);
#pragma GCC unroll 4
    for (int64_t tap = 0; tap < (kCount > 0 ? kCount : taps.count); ++tap) {
      sum = hn::MulAdd(Load(taps.rows + tap * taps.step, i, size),
                       Load({weights.Row(tap)}, i, size), sum);
    }
    Store(sum, to, i, size);
  }
}

void WeighTaps(const Taps& taps, ConstTile weights, Floats to) {
  constexpr int kUsualTaps = 4;
  if (taps.count != kUsualTaps || IsHalf(to.dtype) || IsHalf(taps.rows.dtype))
    return WeighSomeTaps<0>(taps, weights, to);
  WeighSomeTaps<kUsualTaps>({{taps.rows.data}, taps.step, taps.count, taps.channels}, weights,
                            {to.data});
}

void AddTapProducts(const Taps& given, ConstFloats by, Tile sums) {
  const Taps taps = given;
  const int64_t size = taps.channels;
  for (int64_t tap = 0; tap < taps.count; ++tap) {
    const ConstFloats row = taps.rows + tap * taps.step;
    float* sum = sums.Row(tap);
    for (int64_t i = 0; i < size; i += kLanes)
      Store(hn::MulAdd(Load(row, i, size), Load(by, i, size), Load({sum}, i, size)), {sum}, i,
            size);
  }
}

// One vector of channels at one token.
struct ScanToken {
  Vec x;
  Vec step;
  Vec kept;  // 0 where a document starts, and otherwise 1.
};

HWY_INLINE ScanToken TokenOf(const ScanChunk& chunk, int64_t t, int64_t c) {
  return {Load(chunk.x + t * chunk.stride, c, chunk.channels),
          Load({chunk.steps + t * chunk.stride}, c, chunk.channels),
          Splat(chunk.follows[t] ? 1 : 0)};
}

HWY_INLINE Vec DecayOf(const ScanToken& token, const float* exponents) {
  return token.kept * Exponential(token.step * hn::LoadU(kTag, exponents));
}

void AdvanceScan(const ScanChunk& given, ConstTile before, Tile after, Floats y) {
  const ScanChunk chunk = given;
  for (int64_t t = 0; t < chunk.tokens; ++t, before = after) {
    const float* writes = chunk.writes + t * chunk.states;
    const float* reads = chunk.reads + t * chunk.states;
    for (int64_t c = 0; c < chunk.channels; c += kLanes) {
      const ScanToken token = TokenOf(chunk, t, c);
      Vec sum = Splat(0);
      for (int64_t n = 0; n < chunk.states; ++n) {
        const Vec state =
            hn::MulAdd(DecayOf(token, chunk.exponents.Row(n) + c),
                       hn::LoadU(kTag, before.Row(n) + c), Splat(writes[n]) * token.x);
        hn::StoreU(state, kTag, after.Row(n) + c);
        sum = hn::MulAdd(state, Splat(reads[n]), sum);
      }
      if (y.data != nullptr) Store(sum, y + t * chunk.stride, c, chunk.channels);
    }
  }
}

HWY_INLINE void AddProductTo(Vec a, Vec b, float* sum) {
  hn::StoreU(hn::MulAdd(a, b, hn::LoadU(kTag, sum)), kTag, sum);
}

void BackpropagateScan(const ScanChunk& given, ConstTile before, const ScanGradients& wanted,
                       float* scratch) {
  const ScanChunk chunk = given;
  const ScanGradients gradients = wanted;
  // Each holds a vector for each state at each token. `history` starts before the first token.
  const int64_t pitch = chunk.states * kLanes;
  float* write_sums = scratch;
  float* read_sums = write_sums + chunk.tokens * pitch;
  float* decays = read_sums + chunk.tokens * pitch;
  float* history = decays + chunk.tokens * pitch;
  std::fill(write_sums, decays, 0.0F);

  for (int64_t c = 0; c < chunk.channels; c += kLanes) {
    for (int64_t n = 0; n < chunk.states; ++n)
      hn::StoreU(hn::LoadU(kTag, before.Row(n) + c), kTag, history + n * kLanes);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      const ScanToken token = TokenOf(chunk, t, c);
      for (int64_t n = 0, at = t * pitch; n < chunk.states; ++n, at += kLanes) {
        const Vec decay = DecayOf(token, chunk.exponents.Row(n) + c);
        const Vec written = Splat(chunk.writes[t * chunk.states + n]) * token.x;
        hn::StoreU(decay, kTag, decays + at);
        hn::StoreU(hn::MulAdd(decay, hn::LoadU(kTag, history + at), written), kTag,
                   history + at + pitch);
      }
    }
    for (int64_t t = chunk.tokens - 1; t >= 0; --t) {
      const ScanToken token = TokenOf(chunk, t, c);
      const Vec dy = Load(gradients.y + t * chunk.stride, c, chunk.channels);
      Vec dx = Splat(0);
      Vec dstep = Splat(0);
      for (int64_t n = 0, at = t * pitch; n < chunk.states; ++n, at += kLanes) {
        float* carried = gradients.state.Row(n) + c;
        const Vec dh =
            hn::MulAdd(Splat(chunk.reads[t * chunk.states + n]), dy, hn::LoadU(kTag, carried));
        AddProductTo(hn::LoadU(kTag, history + at + pitch), dy, read_sums + at);
        AddProductTo(dh, token.x, write_sums + at);
        dx = hn::MulAdd(dh, Splat(chunk.writes[t * chunk.states + n]), dx);
        const Vec earlier = dh * hn::LoadU(kTag, decays + at);
        hn::StoreU(earlier, kTag, carried);
        const Vec of_power = earlier * hn::LoadU(kTag, history + at);
        dstep = hn::MulAdd(of_power, hn::LoadU(kTag, chunk.exponents.Row(n) + c), dstep);
        AddProductTo(of_power, token.step, gradients.exponents.Row(n) + c);
      }
      Store(dx, gradients.x + t * chunk.stride, c, chunk.channels);
      Store(dstep, {gradients.steps + t * chunk.stride}, c, chunk.channels);
    }
  }
  for (int64_t i = 0; i < chunk.tokens * chunk.states; ++i) {
    gradients.writes[i] = hn::ReduceSum(kTag, hn::LoadU(kTag, write_sums + i * kLanes));
    gradients.reads[i] = hn::ReduceSum(kTag, hn::LoadU(kTag, read_sums + i * kLanes));
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(WeighTaps);
void WeighTaps(const Taps& taps, ConstTile weights, Floats to) {
  HWY_DYNAMIC_DISPATCH(WeighTaps)(taps, weights, to);
}

HWY_EXPORT(AddTapProducts);
void AddTapProducts(const Taps& taps, ConstFloats by, Tile sums) {
  HWY_DYNAMIC_DISPATCH(AddTapProducts)(taps, by, sums);
}

HWY_EXPORT(AdvanceScan);
void AdvanceScan(const ScanChunk& chunk, ConstTile before, Tile after, Floats y) {
  HWY_DYNAMIC_DISPATCH(AdvanceScan)(chunk, before, after, y);
}

HWY_EXPORT(BackpropagateScan);
void BackpropagateScan(const ScanChunk& chunk, ConstTile before, const ScanGradients& gradients,
                       float* scratch) {
  HWY_DYNAMIC_DISPATCH(BackpropagateScan)(chunk, before, gradients, scratch);
}

}  // namespace partita::cpu::simd
#endif
