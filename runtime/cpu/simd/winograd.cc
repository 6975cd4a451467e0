#include "runtime/cpu/simd/winograd.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/winograd.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// The points along one side are 0, a, -a, b, -b and infinity. These lose several times less to
// rounding than the usual 1 and 2, and their powers are exact.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kAA = kA * kA;
constexpr float kBB = kB * kB;
// The weights of Lagrange's interpolation.
constexpr float kAt0 = 1 / (kAA * kBB);
constexpr float kAtA = 1 / (2 * kAA * (kAA - kBB));
constexpr float kAtB = 1 / (2 * kBB * (kBB - kAA));

template <size_t kSize>
using Line = std::array<Vec, kSize>;

// x + factor * y.
HWY_INLINE Vec Plus(Vec x, float factor, Vec y) { return hn::MulAdd(Splat(factor), y, x); }
HWY_INLINE Vec Minus(Vec x, float factor, Vec y) { return hn::NegMulAdd(Splat(factor), y, x); }

HWY_INLINE Line<6> FromInput(const Line<6>& x) {
  const Vec even_a = Minus(x[4], kBB, x[2]);
  const Vec odd_a = Minus(x[3], kBB, x[1]);
  const Vec even_b = Minus(x[4], kAA, x[2]);
  const Vec odd_b = Minus(x[3], kAA, x[1]);
  return {Minus(even_a, kAA, Minus(x[2], kBB, x[0])),
          Plus(even_a, kA, odd_a),
          Minus(even_a, kA, odd_a),
          Plus(even_b, kB, odd_b),
          Minus(even_b, kB, odd_b),
          Minus(Minus(x[5], kBB, x[3]), kAA, odd_a)};
}

HWY_INLINE Line<4> ToOutput(const Line<6>& p) {
  const Vec even_a = p[1] + p[2];
  const Vec odd_a = p[1] - p[2];
  const Vec even_b = p[3] + p[4];
  const Vec odd_b = p[3] - p[4];
  return {p[0] + even_a + even_b, Plus(odd_a * Splat(kA), kB, odd_b),
          Plus(even_a * Splat(kAA), kBB, even_b),
          Plus(Plus(p[5], kAA * kA, odd_a), kBB * kB, odd_b)};
}

HWY_INLINE Line<6> FromOutput(const Line<4>& y) {
  const Vec even_a = Plus(y[0], kAA, y[2]);
  const Vec odd_a = Plus(y[1], kAA, y[3]);
  const Vec even_b = Plus(y[0], kBB, y[2]);
  const Vec odd_b = Plus(y[1], kBB, y[3]);
  return {y[0],
          Plus(even_a, kA, odd_a),
          Minus(even_a, kA, odd_a),
          Plus(even_b, kB, odd_b),
          Minus(even_b, kB, odd_b),
          y[3]};
}

HWY_INLINE Line<6> FromFilter(const Line<3>& w) {
  const Vec even_a = Plus(w[0], kAA, w[2]);
  const Vec even_b = Plus(w[0], kBB, w[2]);
  return {w[0] * Splat(kAt0),
          Plus(even_a, kA, w[1]) * Splat(kAtA),
          Minus(even_a, kA, w[1]) * Splat(kAtA),
          Plus(even_b, kB, w[1]) * Splat(kAtB),
          Minus(even_b, kB, w[1]) * Splat(kAtB),
          w[2]};
}

HWY_INLINE Line<3> ToFilter(const Line<6>& p) {
  const Vec even_a = (p[1] + p[2]) * Splat(kAtA);
  const Vec even_b = (p[3] + p[4]) * Splat(kAtB);
  return {Plus(even_a + even_b, kAt0, p[0]),
          Plus((p[1] - p[2]) * Splat(kA * kAtA), kB * kAtB, p[3] - p[4]),
          Plus(Plus(p[5], kAA, even_a), kBB, even_b)};
}

// Applies a rule down the columns of a square and then along its rows. `load` and `store` take a
// position in row-major order.
template <size_t kFrom, size_t kTo, Line<kTo> kRule(const Line<kFrom>&)>
HWY_INLINE void TransformSquare(const auto& load, const auto& store) {
  Line<kFrom> halfway[kTo];
  for (size_t column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < kFrom; ++row) line[row] = load(row * kFrom + column);
    const Line<kTo> result = kRule(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < kTo; ++row) halfway[row][column] = result[row];
  }
  for (size_t row = 0; row < kTo; ++row) {
    const Line<kTo> result = kRule(halfway[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < kTo; ++column) store(row * kTo + column, result[column]);
  }
}

// The processor's own prefetching does not follow so many streams.
constexpr int64_t kPointsAhead = 32;

HWY_INLINE Vec LoadAndPrefetch(const float* from, int64_t ahead) {
  __builtin_prefetch(from + ahead);
  return hn::LoadU(kTag, from);
}

HWY_INLINE void StoreAndPrefetch(Vec value, float* to, int64_t ahead) {
  __builtin_prefetch(to + ahead, /*for writing*/ 1);
  hn::StoreU(value, kTag, to);
}

template <int kSide, auto kRule>
HWY_INLINE void ToPoints(const Square<kSide>& square, Tile points, int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    TransformSquare<kSide, kInputSide, kRule>(
        [&](int at) HWY_ATTR { return LoadAndPrefetch(square.positions[at] + c, square.next); },
        [&](int at, Vec value)
            HWY_ATTR { StoreAndPrefetch(value, points.Row(at) + c, kPointsAhead); });
  }
}

void InputToPoints(const Square<kInputSide>& input, Tile points, int64_t channels) {
  ToPoints<kInputSide, FromInput>(input, points, channels);
}

void OutputToPoints(const Square<kOutputSide>& output, Tile points, int64_t channels) {
  ToPoints<kOutputSide, FromOutput>(output, points, channels);
}

void PointsToOutput(ConstTile points, const Square<kOutputSide>& output, int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    TransformSquare<kInputSide, kOutputSide, ToOutput>(
        [&](int at) HWY_ATTR { return LoadAndPrefetch(points.Row(at) + c, kPointsAhead); },
        [&](int at, Vec value)
            HWY_ATTR { StoreAndPrefetch(value, output.positions[at] + c, output.next); });
  }
}

// Filters have their taps side by side, so squares of vectors are transposed on the way.
constexpr int kTapSquares = (kTaps + kLanes - 1) / kLanes;
using Taps = Vec[kTapSquares][kLanes];

void FiltersToPoints(ConstTile filters, bool reversed, Tile points, int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    Taps taps;
    for (int s = 0; s < kTapSquares; ++s) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        taps[s][i] = hn::LoadN(kTag, filters.Row(c + i) + s * kLanes, kTaps - s * kLanes);
      }
      TransposeSquare(kTag, taps[s]);
    }
    TransformSquare<3, kInputSide, FromFilter>(
        [&](size_t at) HWY_ATTR {
          if (reversed) at = kTaps - 1 - at;
          return taps[at / kLanes][at % kLanes];
        },
        [&](int at, Vec value)
            HWY_ATTR { StoreAndPrefetch(value, points.Row(at) + c, kPointsAhead); });
  }
}

void PointsToFilters(ConstTile points, Tile filters, int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    Taps taps = {};
    TransformSquare<kInputSide, 3, ToFilter>(
        [&](int at) HWY_ATTR { return LoadAndPrefetch(points.Row(at) + c, kPointsAhead); },
        [&](size_t at, Vec value) HWY_ATTR { taps[at / kLanes][at % kLanes] = value; });
    for (int s = 0; s < kTapSquares; ++s) {
      TransposeSquare(kTag, taps[s]);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        hn::StoreN(taps[s][i], kTag, filters.Row(c + i) + s * kLanes, kTaps - s * kLanes);
      }
    }
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(InputToPoints);
void InputToPoints(const Square<kInputSide>& input, Tile points, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(InputToPoints)(input, points, channels);
}

HWY_EXPORT(PointsToOutput);
void PointsToOutput(ConstTile points, const Square<kOutputSide>& output, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(PointsToOutput)(points, output, channels);
}

HWY_EXPORT(FiltersToPoints);
void FiltersToPoints(ConstTile filters, bool reversed, Tile points, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(FiltersToPoints)(filters, reversed, points, channels);
}

HWY_EXPORT(OutputToPoints);
void OutputToPoints(const Square<kOutputSide>& output, Tile points, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(OutputToPoints)(output, points, channels);
}

HWY_EXPORT(PointsToFilters);
void PointsToFilters(ConstTile points, Tile filters, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(PointsToFilters)(points, filters, channels);
}

}  // namespace partita::cpu::simd
#endif
