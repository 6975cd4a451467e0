// Vectors of f32, loaded from and stored to any float type. Highway compiles this header once for
// each target, hence the guard that toggles.
#if defined(PARTITA_SIMD_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PARTITA_SIMD_VECTOR_INL_H
#undef PARTITA_SIMD_VECTOR_INL_H
#else
#define PARTITA_SIMD_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

#include "runtime/cpu/simd/floats.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, kMaxLanes>;
using Vec = hn::Vec<Tag>;
inline constexpr Tag kTag;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec Splat(float value) { return hn::Set(kTag, value); }

// Without F16C, Highway's vector conversions of f16 do not keep infinities and NaNs.
inline constexpr bool kHasF16C = HWY_TARGET <= HWY_AVX2;

HWY_INLINE Vec LoadHalves(const void* from, DType dtype) {
  if (dtype == DType::kBFloat16) {
    const hn::Rebind<hwy::bfloat16_t, Tag> tag;
    return hn::PromoteTo(kTag, hn::LoadU(tag, static_cast<const hwy::bfloat16_t*>(from)));
  }
  const auto* halves = static_cast<const hwy::float16_t*>(from);
  if constexpr (kHasF16C) {
    return hn::PromoteTo(kTag, hn::LoadU(hn::Rebind<hwy::float16_t, Tag>(), halves));
  } else {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = hwy::F32FromF16(halves[i]);
    return hn::LoadU(kTag, lanes);
  }
}

HWY_INLINE void StoreHalves(Vec value, void* to, DType dtype) {
  if (dtype == DType::kBFloat16) {
    const hn::Rebind<hwy::bfloat16_t, Tag> tag;
    return hn::StoreU(hn::DemoteTo(tag, value), tag, static_cast<hwy::bfloat16_t*>(to));
  }
  auto* halves = static_cast<hwy::float16_t*>(to);
  if constexpr (kHasF16C) {
    const hn::Rebind<hwy::float16_t, Tag> tag;
    hn::StoreU(hn::DemoteTo(tag, value), tag, halves);
  } else {
    float lanes[kLanes];
    hn::StoreU(value, kTag, lanes);
    for (int i = 0; i < kLanes; ++i) halves[i] = hwy::F16FromF32(lanes[i]);
  }
}

// Out of line, to keep every loop's code small.
HWY_NOINLINE inline Vec LoadPart(ConstFloats from, int64_t count) {
  if (!IsHalf(from.dtype)) return hn::LoadN(kTag, static_cast<const float*>(from.data), count);
  const hn::Rebind<uint16_t, Tag> tag;
  uint16_t bits[kLanes];
  hn::StoreU(hn::LoadN(tag, static_cast<const uint16_t*>(from.data), count), tag, bits);
  return LoadHalves(bits, from.dtype);
}

HWY_NOINLINE inline void StorePart(Vec value, Floats to, int64_t count) {
  if (!IsHalf(to.dtype)) return hn::StoreN(value, kTag, static_cast<float*>(to.data), count);
  const hn::Rebind<uint16_t, Tag> tag;
  uint16_t bits[kLanes];
  StoreHalves(value, bits, to.dtype);
  hn::StoreN(hn::LoadU(tag, bits), tag, static_cast<uint16_t*>(to.data), count);
}

// The vector at element `i` of `size`, with zeros past the end. The branch on the type always goes
// one way, and costs less than compiling each loop for every mix of types.
HWY_INLINE Vec Load(ConstFloats from, int64_t i, int64_t size) {
  if (HWY_UNLIKELY(i + kLanes > size)) return LoadPart(from + i, size - i);
  if (HWY_LIKELY(from.dtype == DType::kFloat32)) {
    return hn::LoadU(kTag, static_cast<const float*>(from.data) + i);
  }
  return LoadHalves(static_cast<const uint16_t*>(from.data) + i, from.dtype);
}

HWY_INLINE void Store(Vec value, Floats to, int64_t i, int64_t size) {
  if (HWY_UNLIKELY(i + kLanes > size)) return StorePart(value, to + i, size - i);
  if (HWY_LIKELY(to.dtype == DType::kFloat32)) {
    return hn::StoreU(value, kTag, static_cast<float*>(to.data) + i);
  }
  StoreHalves(value, static_cast<uint16_t*>(to.data) + i, to.dtype);
}

// The vector at element `i` of `size`, with `fill` in its lanes past the end.
HWY_INLINE Vec Padded(Vec value, float fill, int64_t i, int64_t size) {
  if (HWY_LIKELY(i + kLanes <= size)) return value;
  return hn::IfThenElse(hn::FirstN(kTag, size - i), value, Splat(fill));
}

// The larger or the smaller, but NaN if either is.
HWY_INLINE Vec MaxOrNaN(Vec a, Vec b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
HWY_INLINE Vec MinOrNaN(Vec a, Vec b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}

// Transposes a square of vectors. Each perfect shuffle rotates the bits of (row, lane) by one.
template <typename D, size_t kSide>
HWY_INLINE void TransposeSquare(D tag, hn::Vec<D> (&rows)[kSide]) {
#pragma GCC unroll 4
  for (size_t done = 1; done < kSide; done *= 2) {
    hn::Vec<D> mixed[kSide];
#pragma GCC unroll 8
    for (size_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(tag, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(tag, rows[i], rows[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
}

// The sum of the vectors `term(i)` over `size` elements. Blocks add up in f64, so that the error
// does not grow with the size.
template <typename Term>
HWY_INLINE double SumOver(int64_t size, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    const int64_t end = std::min(size, begin + kBlock);
    // Two sums that take turns halve the wait for each addition.
    Vec sum = Splat(0);
    Vec other = Splat(0);
    for (int64_t i = begin; i < end; i += kLanes) {
      const Vec next = sum + Padded(term(i), 0, i, size);
      sum = other;
      other = next;
    }
    total += hn::ReduceSum(kTag, sum + other);
  }
  return total;
}

}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
