#include "runtime/cpu/simd/tile.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/tile.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec VisibleScores(const float* scores, int64_t i, int64_t visible) {
  return Padded(hn::LoadU(kTag, scores + i), -kInfinity, i, visible);
}

void CapScores(const Scores& given, float cap, Tile slopes) {
  const Scores scores = given;
  const Vec inverse = Splat(1 / cap);
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* line = scores.tile.Row(row);
    const int64_t visible = scores.Visible(row);
    for (int64_t i = 0; i < visible; i += kLanes) {
      const Vec bend = HyperbolicTangent(hn::LoadU(kTag, line + i) * inverse);
      hn::StoreU(bend * Splat(cap), kTag, line + i);
      if (slopes.data == nullptr) continue;
      hn::StoreU(hn::NegMulAdd(bend, bend, Splat(1)), kTag, slopes.Row(row) + i);
    }
  }
}

// Each pass goes over all rows, so that one row's reduction overlaps the next row's loads.
void AbsorbScores(const Scores& given, RunningSoftmax* softmax, Tile weighted, int64_t width) {
  const Scores scores = given;
  for (int64_t first = 0; first < scores.rows; first += kLanes) {
    const int64_t rows = std::min(kLanes, scores.rows - first);
    float shifts[kLanes] = {};
    float corrections[kLanes] = {};
    for (int64_t r = 0; r < rows; ++r) {
      const float* line = scores.tile.Row(first + r);
      const int64_t visible = scores.Visible(first + r);
      const float before = softmax[first + r].largest;
      Vec largest = Splat(before);
      for (int64_t i = 0; i < visible; i += kLanes) {
        largest = hn::Max(largest, VisibleScores(line, i, visible));
      }
      const float after = softmax[first + r].largest = hn::ReduceMax(kTag, largest);
      // While every score is -inf, any finite shift gives the right weights of 0.
      shifts[r] = after == -kInfinity ? 0 : after;
      corrections[r] = before - shifts[r];
    }
    hn::StoreU(Exponential(hn::LoadU(kTag, corrections)), kTag, corrections);
    for (int64_t r = 0; r < rows; ++r) {
      float* line = scores.tile.Row(first + r);
      const int64_t visible = scores.Visible(first + r);
      Vec sum = Splat(0);
      int64_t i = 0;
      for (; i < visible; i += kLanes) {
        const Vec weights = Exponential(VisibleScores(line, i, visible) - Splat(shifts[r]));
        hn::StoreU(weights, kTag, line + i);
        sum += weights;
      }
      for (; i < scores.columns; i += kLanes) hn::StoreU(Splat(0), kTag, line + i);
      softmax[first + r].sum = softmax[first + r].sum * corrections[r] + hn::ReduceSum(kTag, sum);
      float* values = weighted.Row(first + r);
      for (i = 0; i < width; i += kLanes) {
        hn::StoreU(hn::LoadU(kTag, values + i) * Splat(corrections[r]), kTag, values + i);
      }
    }
  }
}

void BackpropagateScores(const Scores& given, Tile gradient, Tile kept, Tile cap_slopes,
                         const float* log_sums, const float* output_dots) {
  const Scores scores = given;
  for (int64_t row = 0; row < scores.rows; ++row) {
    const int64_t visible = log_sums[row] == -kInfinity ? 0 : scores.Visible(row);
    const Vec log_sum = Splat(log_sums[row]);
    const Vec output_dot = Splat(output_dots[row]);
    float* line = scores.tile.Row(row);
    float* slopes = gradient.Row(row);
    int64_t i = 0;
    for (; i < visible; i += kLanes) {
      const Vec factor = kept.data == nullptr ? Splat(1) : hn::LoadU(kTag, kept.Row(row) + i);
      const Vec probability = Exponential(VisibleScores(line, i, visible) - log_sum);
      Vec excess = hn::MulSub(hn::LoadU(kTag, slopes + i), factor, output_dot);
      if (cap_slopes.data != nullptr) excess *= hn::LoadU(kTag, cap_slopes.Row(row) + i);
      hn::StoreU(Padded(probability * factor, 0, i, visible), kTag, line + i);
      hn::StoreU(Padded(probability * excess, 0, i, visible), kTag, slopes + i);
    }
    for (; i < scores.columns; i += kLanes) {
      hn::StoreU(Splat(0), kTag, line + i);
      hn::StoreU(Splat(0), kTag, slopes + i);
    }
  }
}

void DotRows(Tile a, ConstFloats b, int64_t b_stride, int64_t rows, int64_t width, float* dots) {
  for (int64_t row = 0; row < rows; ++row, b = b + b_stride) {
    Vec sum = Splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      sum = hn::MulAdd(Load({a.Row(row)}, i, width), Load(b, i, width), sum);
    }
    dots[row] = hn::ReduceSum(kTag, sum);
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(CapScores);
void CapScores(const Scores& scores, float cap, Tile slopes) {
  HWY_DYNAMIC_DISPATCH(CapScores)(scores, cap, slopes);
}

HWY_EXPORT(AbsorbScores);
void AbsorbScores(const Scores& scores, RunningSoftmax* softmax, Tile weighted, int64_t width) {
  HWY_DYNAMIC_DISPATCH(AbsorbScores)(scores, softmax, weighted, width);
}

HWY_EXPORT(BackpropagateScores);
void BackpropagateScores(const Scores& scores, Tile gradient, Tile kept, Tile cap_slopes,
                         const float* log_sums, const float* output_dots) {
  HWY_DYNAMIC_DISPATCH(BackpropagateScores)(scores, gradient, kept, cap_slopes, log_sums,
                                            output_dots);
}

HWY_EXPORT(DotRows);
void DotRows(Tile a, ConstFloats b, int64_t b_stride, int64_t rows, int64_t width, float* dots) {
  HWY_DYNAMIC_DISPATCH(DotRows)(a, b, b_stride, rows, width, dots);
}

}  // namespace partita::cpu::simd
#endif
