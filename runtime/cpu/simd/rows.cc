#include "runtime/cpu/simd/rows.h"

#include <cmath>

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

struct Moments {
  float mean;
  float inverse_deviation;
};

Moments MomentsOf(const Norm& norm, ConstFloats x, int64_t size) {
  const float mean = norm.rms ? 0 : HWY_NAMESPACE::SumOfShifted(x, 0, size) / size;
  const float variance = SumOver(size,
                                 [&](int64_t i) HWY_ATTR {
                                   const Vec deviation = Load(x, i, size) - Splat(mean);
                                   return deviation * deviation;
                                 }) /
                         size;
  return {mean, 1 / std::sqrt(variance + norm.epsilon)};
}

HWY_INLINE Vec Normalized(Vec x, Moments moments) {
  return (x - Splat(moments.mean)) * Splat(moments.inverse_deviation);
}

void LayerNorm(Norm norm, ConstFloats x, Floats y, int64_t size) {
  const Moments moments = MomentsOf(norm, x, size);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec bias = norm.bias.data == nullptr ? Splat(0) : Load(norm.bias, i, size);
    Store(hn::MulAdd(Normalized(Load(x, i, size), moments), Load(norm.scale, i, size), bias), y, i,
          size);
  }
}

void LayerNormGrad(Norm norm, ConstFloats dy, ConstFloats x, Floats dx, float* dscale, float* dbias,
                   int64_t size) {
  const Moments moments = MomentsOf(norm, x, size);
  Vec scaled_sum = Splat(0);
  const double projection = SumOver(size, [&](int64_t i) HWY_ATTR {
    const Vec scaled = Load(dy, i, size) * Load(norm.scale, i, size);
    scaled_sum += scaled;
    return scaled * Normalized(Load(x, i, size), moments);
  });
  const Vec mean_projection = Splat(projection / size);
  const Vec mean_scaled = Splat(norm.rms ? 0 : hn::ReduceSum(kTag, scaled_sum) / size);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec gradient = Load(dy, i, size);
    const Vec normalized = Normalized(Load(x, i, size), moments);
    Store(hn::MulAdd(gradient, normalized, Load({dscale}, i, size)), {dscale}, i, size);
    Store(gradient + Load({dbias}, i, size), {dbias}, i, size);
    const Vec centred = hn::MulSub(gradient, Load(norm.scale, i, size), mean_scaled);
    Store(hn::NegMulAdd(normalized, mean_projection, centred) * Splat(moments.inverse_deviation),
          dx, i, size);
  }
}

void Rotary(ConstFloats x, ConstFloats cos, ConstFloats sin, bool adjoint, Floats y, int64_t size) {
  const int64_t half = size / 2;
  // The adjoint swaps the halves of the sines, and their signs.
  const ConstFloats first_sin = sin + (adjoint ? half : 0);
  const ConstFloats second_sin = sin + (adjoint ? 0 : half);
  const Vec sign = Splat(adjoint ? -1 : 1);
  for (int64_t i = 0; i < half; i += kLanes) {
    const Vec first = Load(x, i, half);
    const Vec second = Load(x + half, i, half);
    const Vec new_first =
        hn::NegMulAdd(second * sign, Load(first_sin, i, half), first * Load(cos, i, half));
    const Vec new_second =
        hn::MulAdd(first * sign, Load(second_sin, i, half), second * Load(cos + half, i, half));
    Store(new_first, y, i, half);
    Store(new_second, y + half, i, half);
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
void LayerNorm(Norm norm, ConstFloats x, Floats y, int64_t size) {
  HWY_DYNAMIC_DISPATCH(LayerNorm)(norm, x, y, size);
}

HWY_EXPORT(LayerNormGrad);
void LayerNormGrad(Norm norm, ConstFloats dy, ConstFloats x, Floats dx, float* dscale, float* dbias,
                   int64_t size) {
  HWY_DYNAMIC_DISPATCH(LayerNormGrad)(norm, dy, x, dx, dscale, dbias, size);
}

HWY_EXPORT(Rotary);
void Rotary(ConstFloats x, ConstFloats cos, ConstFloats sin, bool adjoint, Floats y, int64_t size) {
  HWY_DYNAMIC_DISPATCH(Rotary)(x, cos, sin, adjoint, y, size);
}

}  // namespace partita::cpu::simd
#endif
