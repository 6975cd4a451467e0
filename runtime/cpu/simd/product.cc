#include "runtime/cpu/simd/product.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/product.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// As many sums as leave registers for a row of b and an element of a.
constexpr int kMostVectors = HWY_TARGET <= HWY_AVX3 ? 4 : 2;
constexpr int64_t kLine = 16;  // The floats in a cache line.
// The steps along k between one round of prefetches and the next.
constexpr int64_t kRoundSteps = 2 * kLine;
constexpr int kLinesInRound = 4;

HWY_INLINE void PrefetchFar(const float* line) { __builtin_prefetch(line, 0, /*to L2*/ 2); }

HWY_INLINE void Advance(Lookahead& ahead) {
  if (ahead.rows == 0) return;
  for (int i = 0; i < kLinesInRound; ++i) PrefetchFar(ahead.rest.data + ahead.column + i * kLine);
  ahead.column += kLinesInRound * kLine;
  if (ahead.column < ahead.columns) return;
  ahead = {ahead.rest.From(1), ahead.rows - 1, ahead.columns};
}

// Finishes the last columns, which fill no vector.
void FinishPart(const Product& product, int64_t row, int64_t column, const Vec* sums, int rows) {
  for (int r = 0; r < rows; ++r) {
    Vec sum = sums[r];
    if (product.bias != nullptr) sum += Load({product.bias}, column, product.n);
    if (product.addend.data != nullptr)
      sum += Load({product.addend.Row(row + r)}, column, product.n);
    Store(sum, {product.c.Row(row + r)}, column, product.n);
  }
}

template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyPanel(const Product& product, int64_t row, int64_t column) {
  constexpr int kSums = kRows * kVectors;
  const int64_t row_step = product.transpose_a ? 1 : product.a.stride;
  const int64_t depth_step = product.transpose_a ? product.a.stride : 1;
  const int64_t b_step = product.b.stride;
  const float* a = product.a.data + row * row_step;
  const float* b =
      product.b.data + column / kPanelColumns * product.panel_stride + column % kPanelColumns;
  const Tile c = product.c.From(row, column);
  const bool adds = product.addend.data != nullptr;
  const ConstTile addend = adds ? product.addend.From(row, column) : c;

  Vec sums[kSums];
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) sums[i] = Splat(0);
  for (int64_t done = 0; done < product.k; done += kRoundSteps) {
    if (product.lookahead != nullptr) {
      Advance(*product.lookahead);
      if (const int64_t r = done / kRoundSteps; r < kRows) {
        for (int64_t i = 0; i < kVectors * kLanes; i += kLine) {
          PrefetchFar(c.Row(r) + i);
          PrefetchFar(addend.Row(r) + i);
        }
      }
      for (int r = kRows; r < 2 * kRows && column == 0; ++r) {
        for (int64_t i = 0; i < kRoundSteps; i += kLine) PrefetchFar(a + r * row_step + i);
      }
    }
    for (int64_t left = std::min(kRoundSteps, product.k - done); left > 0; --left) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        sums[i] = hn::MulAdd(Splat(a[i / kVectors * row_step]),
                             hn::LoadU(kTag, b + i % kVectors * kLanes), sums[i]);
      }
      a += depth_step;
      b += b_step;
    }
  }

  if (kVectors == 1 && column + kLanes > product.n) {
    Vec spilled[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) spilled[r] = sums[r];
    return FinishPart(product, row, column, spilled, kRows);
  }
  if (const float* bias = product.bias) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i)
      sums[i] += hn::LoadU(kTag, bias + column + i % kVectors * kLanes);
  }
  if (adds) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      sums[i] += hn::LoadU(kTag, addend.Row(i / kVectors) + i % kVectors * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) {
    hn::StoreU(sums[i], kTag, c.Row(i / kVectors) + i % kVectors * kLanes);
  }
}

// The columns from `column` on, in the widest panels that fit.
template <int kRows, int kVectors = kMostVectors>
HWY_INLINE void MultiplyColumns(const Product& product, int64_t row, int64_t column = 0) {
  constexpr int64_t kLeast = kVectors == 1 ? 1 : kVectors * kLanes;
  for (; column + kLeast <= product.n; column += kVectors * kLanes) {
    MultiplyPanel<kRows, kVectors>(product, row, column);
  }
  if constexpr (kVectors > 1) MultiplyColumns<kRows, kVectors - 1>(product, row, column);
}

void Multiply(const Product& product) {
  int64_t row = 0;
  // Eight rows go faster as two fours than as a six and a two.
  for (; row + kPanelRows <= product.m && row + 8 != product.m; row += kPanelRows) {
    MultiplyColumns<kPanelRows>(product, row);
  }
  for (; row + 4 <= product.m; row += 4) MultiplyColumns<4>(product, row);
  for (; row < product.m; ++row) MultiplyColumns<1>(product, row);
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(Multiply);
void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }

}  // namespace partita::cpu::simd
#endif
