#include "runtime/cpu/simd/rows.h"

#include <cmath>
#include <numbers>

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/rows.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

double SumOfExps(ConstFloats x, float shift, int64_t size) {
  return SumOver(size,
                 [&](int64_t i) HWY_ATTR { return Exponential(Load(x, i, size) - Splat(shift)); });
}

double SumOfShifted(ConstFloats x, float shift, int64_t size) {
  return SumOver(size, [&](int64_t i) HWY_ATTR { return Load(x, i, size) - Splat(shift); });
}

void ScaledExps(ConstFloats x, float shift, float factor, float offset, Floats y, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec exps = Exponential(Load(x, i, size) - Splat(shift));
    Store(hn::MulAdd(exps, Splat(factor), Splat(offset)), y, i, size);
  }
}

void Softmax(ConstFloats x, Floats y, int64_t size) {
  Vec largest = Splat(-kInfinity);
  for (int64_t i = 0; i < size; i += kLanes) {
    largest = hn::Max(largest, Padded(Load(x, i, size), -kInfinity, i, size));
  }
  const float shift = hn::ReduceMax(kTag, largest);
  if (IsHalf(y.dtype)) {
    // The output is too coarse to hold the exponentials until their sum is known.
    return HWY_NAMESPACE::ScaledExps(x, shift, 1 / HWY_NAMESPACE::SumOfExps(x, shift, size), 0, y,
                                     size);
  }
  const double sum = SumOver(size, [&](int64_t i) HWY_ATTR {
    const Vec exps = Exponential(Load(x, i, size) - Splat(shift));
    Store(exps, y, i, size);
    return exps;
  });
  for (int64_t i = 0; i < size; i += kLanes) {
    Store(Load({y.data}, i, size) * Splat(1 / sum), y, i, size);
  }
}

void SoftmaxGrad(ConstFloats dy, ConstFloats y, Floats dx, int64_t size) {
  const Vec dot = Splat(
      SumOver(size, [&](int64_t i) HWY_ATTR { return Load(dy, i, size) * Load(y, i, size); }));
  for (int64_t i = 0; i < size; i += kLanes) {
    Store((Load(dy, i, size) - dot) * Load(y, i, size), dx, i, size);
  }
}

// Kahan's summation, for each lane.
struct ColumnSum {
  Vec sum;
  Vec excess;

  HWY_INLINE void Add(Vec term) {
    const Vec corrected = term - excess;
    const Vec next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
};

void SoftmaxColumns(ConstFloats x, Floats y, int64_t size, int64_t stride, int64_t columns) {
  const int64_t end = size * stride;
  for (int64_t i = 0; i < columns; i += kLanes) {
    Vec shift = Splat(-kInfinity);
    for (int64_t at = 0; at < end; at += stride) shift = hn::Max(shift, Load(x + at, i, columns));
    ColumnSum exps{Splat(0), Splat(0)};
    for (int64_t at = 0; at < end; at += stride) {
      exps.Add(Exponential(Load(x + at, i, columns) - shift));
    }
    const Vec factor = Splat(1) / exps.sum;
    for (int64_t at = 0; at < end; at += stride) {
      Store(Exponential(Load(x + at, i, columns) - shift) * factor, y + at, i, columns);
    }
  }
}

void SoftmaxGradColumns(ConstFloats dy, ConstFloats y, Floats dx, int64_t size, int64_t stride,
                        int64_t columns) {
  const int64_t end = size * stride;
  for (int64_t i = 0; i < columns; i += kLanes) {
    ColumnSum dot{Splat(0), Splat(0)};
    for (int64_t at = 0; at < end; at += stride) {
      dot.Add(Load(dy + at, i, columns) * Load(y + at, i, columns));
    }
    for (int64_t at = 0; at < end; at += stride) {
      Store((Load(dy + at, i, columns) - dot.sum) * Load(y + at, i, columns), dx + at, i, columns);
    }
  }
}

// Each pass goes over a few rows, so that one row's reduction overlaps the next row's loads.
constexpr int64_t kMostNormRows = 16;

int64_t NormRowsOf(int64_t width) { return std::clamp<int64_t>(2048 / width, 1, kMostNormRows); }

struct Moments {
  float mean;
  float inverse_deviation;
};

void FindMoments(const Norm& norm, ConstFloats x, int64_t rows, Moments* moments) {
  const int64_t size = norm.width;
  for (int64_t r = 0; r < rows; ++r) {
    const ConstFloats row = x + r * size;
    moments[r].mean =
        norm.rms ? 0 : SumOver(size, [&](int64_t i) HWY_ATTR { return Load(row, i, size); }) / size;
  }
  for (int64_t r = 0; r < rows; ++r) {
    const ConstFloats row = x + r * size;
    const Vec mean = Splat(moments[r].mean);
    const float variance = SumOver(size,
                                   [&](int64_t i) HWY_ATTR {
                                     const Vec deviation = Load(row, i, size) - mean;
                                     return deviation * deviation;
                                   }) /
                           size;
    moments[r].inverse_deviation = 1 / std::sqrt(variance + norm.epsilon);
  }
}

HWY_INLINE Vec Normalized(Vec x, Moments moments) {
  return (x - Splat(moments.mean)) * Splat(moments.inverse_deviation);
}

void LayerNorm(const Norm& norm, ConstFloats x, Floats y, int64_t rows) {
  const auto [scale, bias, epsilon, rms, size] = norm;
  for (const int64_t most = NormRowsOf(size); rows > 0; rows -= most) {
    Moments moments[kMostNormRows];
    FindMoments(norm, x, std::min(most, rows), moments);
    for (int64_t r = 0; r < std::min(most, rows); ++r, x = x + size, y = y + size) {
      const Moments own = moments[r];
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec shift = bias.data == nullptr ? Splat(0) : Load(bias, i, size);
        Store(hn::MulAdd(Normalized(Load(x, i, size), own), Load(scale, i, size), shift), y, i,
              size);
      }
    }
  }
}

void LayerNormGrad(const Norm& norm, ConstFloats dy, ConstFloats x, ConstFloats addend, Floats dx,
                   float* dscale, float* dbias, int64_t rows) {
  const ConstFloats scale = norm.scale;
  const int64_t size = norm.width;
  for (int64_t first = 0, most = NormRowsOf(size); first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    Moments moments[kMostNormRows];
    float projections[kMostNormRows];
    float means[kMostNormRows];
    FindMoments(norm, x + first * size, count, moments);
    for (int64_t r = 0, at = first * size; r < count; ++r, at += size) {
      Vec scaled_sum = Splat(0);
      projections[r] = SumOver(size,
                               [&](int64_t i) HWY_ATTR {
                                 const Vec scaled = Load(dy + at, i, size) * Load(scale, i, size);
                                 scaled_sum += scaled;
                                 return scaled * Normalized(Load(x + at, i, size), moments[r]);
                               }) /
                       size;
      means[r] = norm.rms ? 0 : hn::ReduceSum(kTag, scaled_sum) / size;
    }
    for (int64_t r = 0, at = first * size; r < count; ++r, at += size) {
      const Moments own = moments[r];
      const Vec projection = Splat(projections[r]);
      const Vec mean = Splat(means[r]);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec gradient = Load(dy + at, i, size);
        const Vec normalized = Normalized(Load(x + at, i, size), own);
        Store(hn::MulAdd(gradient, normalized, Load({dscale}, i, size)), {dscale}, i, size);
        Store(gradient + Load({dbias}, i, size), {dbias}, i, size);
        const Vec centred = hn::MulSub(gradient, Load(scale, i, size), mean);
        Vec result = hn::NegMulAdd(normalized, projection, centred) * Splat(own.inverse_deviation);
        if (addend.data != nullptr) result += Load(addend + at, i, size);
        Store(result, dx + at, i, size);
      }
    }
  }
}

void Rotary(const Rotation& rotation, int64_t first, int64_t cos_row, int64_t sin_row,
            int64_t rows) {
  const DType dtype = rotation.dtype;
  const int64_t size = rotation.width;
  const int64_t half = size / 2;
  const Vec sign = Splat(rotation.adjoint ? -1 : 1);
  for (int64_t r = 0; r < rows; ++r) {
    const auto x = ConstFloats{rotation.x, dtype} + (first + r) * size;
    const auto y = Floats{rotation.y, dtype} + (first + r) * size;
    const ConstFloats cos = rotation.cos + (cos_row + r * rotation.cos_step) * size;
    const ConstFloats sin = rotation.sin + (sin_row + r * rotation.sin_step) * size;
    // The adjoint swaps the halves of the sines, and their signs.
    const ConstFloats low_sin = sin + (rotation.adjoint ? half : 0);
    const ConstFloats high_sin = sin + (rotation.adjoint ? 0 : half);
    for (int64_t i = 0; i < half; i += kLanes) {
      const Vec low = Load(x, i, half);
      const Vec high = Load(x + half, i, half);
      const Vec new_low =
          hn::NegMulAdd(high * sign, Load(low_sin, i, half), low * Load(cos, i, half));
      const Vec new_high =
          hn::MulAdd(low * sign, Load(high_sin, i, half), high * Load(cos + half, i, half));
      Store(new_low, y, i, half);
      Store(new_high, y + half, i, half);
    }
  }
}

void RotaryTables(int64_t position, const float* frequencies, float amplitude, int64_t pairs,
                  float* cos, float* sin) {
  constexpr double kTurn = 2 * std::numbers::pi;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    float angles[kLanes];
    hn::StoreU(Load({frequencies}, i, pairs) * Splat(position), kTag, angles);
    // SinCos holds only for small angles, so whole turns are taken off first, in double.
    for (float& angle : angles)
      angle = static_cast<float>(angle - kTurn * std::rint(angle * (1 / kTurn)));
    Vec sines;
    Vec cosines;
    hn::SinCos(kTag, hn::LoadU(kTag, angles), sines, cosines);
    for (const int64_t half : {int64_t{0}, pairs}) {
      Store(cosines * Splat(amplitude), {cos + half}, i, pairs);
      Store(sines * Splat(amplitude), {sin + half}, i, pairs);
    }
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(Softmax);
void Softmax(ConstFloats x, Floats y, int64_t size) { HWY_DYNAMIC_DISPATCH(Softmax)(x, y, size); }

HWY_EXPORT(SoftmaxGrad);
void SoftmaxGrad(ConstFloats dy, ConstFloats y, Floats dx, int64_t size) {
  HWY_DYNAMIC_DISPATCH(SoftmaxGrad)(dy, y, dx, size);
}

HWY_EXPORT(SoftmaxColumns);
void SoftmaxColumns(ConstFloats x, Floats y, int64_t size, int64_t stride, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(SoftmaxColumns)(x, y, size, stride, columns);
}

HWY_EXPORT(SoftmaxGradColumns);
void SoftmaxGradColumns(ConstFloats dy, ConstFloats y, Floats dx, int64_t size, int64_t stride,
                        int64_t columns) {
  HWY_DYNAMIC_DISPATCH(SoftmaxGradColumns)(dy, y, dx, size, stride, columns);
}

HWY_EXPORT(SumOfExps);
double SumOfExps(ConstFloats x, float shift, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(SumOfExps)(x, shift, size);
}

HWY_EXPORT(SumOfShifted);
double SumOfShifted(ConstFloats x, float shift, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(SumOfShifted)(x, shift, size);
}

HWY_EXPORT(ScaledExps);
void ScaledExps(ConstFloats x, float shift, float factor, float offset, Floats y, int64_t size) {
  HWY_DYNAMIC_DISPATCH(ScaledExps)(x, shift, factor, offset, y, size);
}

HWY_EXPORT(LayerNorm);
void LayerNorm(const Norm& norm, ConstFloats x, Floats y, int64_t rows) {
  HWY_DYNAMIC_DISPATCH(LayerNorm)(norm, x, y, rows);
}

HWY_EXPORT(LayerNormGrad);
void LayerNormGrad(const Norm& norm, ConstFloats dy, ConstFloats x, ConstFloats addend, Floats dx,
                   float* dscale, float* dbias, int64_t rows) {
  HWY_DYNAMIC_DISPATCH(LayerNormGrad)(norm, dy, x, addend, dx, dscale, dbias, rows);
}

HWY_EXPORT(Rotary);
void Rotary(const Rotation& rotation, int64_t first, int64_t cos_row, int64_t sin_row,
            int64_t rows) {
  HWY_DYNAMIC_DISPATCH(Rotary)(rotation, first, cos_row, sin_row, rows);
}

HWY_EXPORT(RotaryTables);
void RotaryTables(int64_t position, const float* frequencies, float amplitude, int64_t pairs,
                  float* cos, float* sin) {
  HWY_DYNAMIC_DISPATCH(RotaryTables)(position, frequencies, amplitude, pairs, cos, sin);
}

}  // namespace partita::cpu::simd
#endif
