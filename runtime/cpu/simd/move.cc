#include "runtime/cpu/simd/move.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/move.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

HWY_INLINE void ConvertRow(ConstFloats from, Floats to, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += kLanes)
    Store(Load(from, i, size) * Splat(factor), to, i, size);
}

void Convert(ConstFloats from, Floats to, int64_t size, float factor) {
  ConvertRow(from, to, size, factor);
}

// The processor does not foresee short rows that lie far apart. Past a block's end, where the next
// block often lies, a prefetch does no harm.
HWY_INLINE void PrefetchRow(const void* begin, const void* end) {
  constexpr int64_t kCacheLine = 64;
  for (const auto* line = static_cast<const char*>(begin); line < end; line += kCacheLine) {
    __builtin_prefetch(line);
  }
}

HWY_INLINE void ConvertRows(ConstFloats from, Floats to, const Block& block, float factor) {
  constexpr int64_t kRowsAhead = 8;
  const auto [rows, columns, from_stride, to_stride] = block;
  for (int64_t row = 0; row < rows; ++row, from = from + from_stride, to = to + to_stride) {
    const ConstFloats next_from = from + kRowsAhead * from_stride;
    const Floats next_to = to + kRowsAhead * to_stride;
    PrefetchRow(next_from.data, (next_from + columns).data);
    PrefetchRow(next_to.data, (next_to + columns).data);
    ConvertRow(from, to, columns, factor);
  }
}

void ConvertBlock(ConstFloats from, Floats to, const Block& block, float factor) {
  // Rows are short, so it pays to have a loop that knows its types.
  if (IsHalf(from.dtype) || IsHalf(to.dtype)) return ConvertRows(from, to, block, factor);
  ConvertRows({from.data}, {to.data}, block, factor);
}

template <typename T>
void TransposeAs(const void* source, void* target, const Block& block) {
  constexpr hn::CappedTag<T, kMaxLanes> kBits;
  constexpr int64_t kSide = hn::MaxLanes(kBits);
  const auto [rows, columns, from_stride, to_stride] = block;
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t row = 0; row < rows; row += kSide) {
      const T* from = static_cast<const T*>(source) + row * from_stride + column;
      T* to = static_cast<T*>(target) + column * to_stride + row;
      if (row + kSide <= rows && column + kSide <= columns) {
        hn::Vec<decltype(kBits)> square[kSide];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) square[i] = hn::LoadU(kBits, from + i * from_stride);
        TransposeSquare(kBits, square);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) hn::StoreU(square[i], kBits, to + i * to_stride);
        continue;
      }
      for (int64_t j = 0; j < std::min(kSide, columns - column); ++j) {
        for (int64_t i = 0; i < std::min(kSide, rows - row); ++i) {
          to[j * to_stride + i] = from[i * from_stride + j];
        }
      }
    }
  }
}

void TransposeFloats(ConstFloats from, Floats to, const Block& block) {
  const auto [rows, columns, from_stride, to_stride] = block;
  if (!IsHalf(from.dtype) && !IsHalf(to.dtype) && rows % kLanes == 0 && columns % kLanes == 0) {
    return TransposeAs<uint32_t>(from.data, to.data, block);
  }
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] =
            row + i < rows ? Load(from + (row + i) * from_stride, column, columns) : Splat(0);
      }
      TransposeSquare(kTag, square);
      for (int64_t i = 0; i < std::min(kLanes, columns - column); ++i) {
        Store(square[i], to + (column + i) * to_stride, row, rows);
      }
    }
  }
}

void TransposeBits(const void* from, void* to, const Block& block, int64_t element_size) {
  switch (element_size) {
    case 1: return TransposeAs<uint8_t>(from, to, block);
    case 2: return TransposeAs<uint16_t>(from, to, block);
    case 4: return TransposeAs<uint32_t>(from, to, block);
    default: return TransposeAs<uint64_t>(from, to, block);
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(Convert);
void Convert(ConstFloats from, Floats to, int64_t size, float factor) {
  HWY_DYNAMIC_DISPATCH(Convert)(from, to, size, factor);
}

HWY_EXPORT(ConvertBlock);
void ConvertBlock(ConstFloats from, Floats to, const Block& block, float factor) {
  HWY_DYNAMIC_DISPATCH(ConvertBlock)(from, to, block, factor);
}

HWY_EXPORT(TransposeFloats);
void TransposeFloats(ConstFloats from, Floats to, const Block& block) {
  HWY_DYNAMIC_DISPATCH(TransposeFloats)(from, to, block);
}

HWY_EXPORT(TransposeBits);
void TransposeBits(const void* from, void* to, const Block& block, int64_t element_size) {
  HWY_DYNAMIC_DISPATCH(TransposeBits)(from, to, block, element_size);
}

}  // namespace partita::cpu::simd
#endif
