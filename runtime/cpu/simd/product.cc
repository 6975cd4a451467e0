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
constexpr int64_t kNativeColumns = std::max(kMostVectors * kLanes, kMaxLanes);
constexpr int64_t kLine = Lookahead::kLine;
constexpr int64_t kRoundSteps = Lookahead::kRoundSteps;

HWY_INLINE void PrefetchFar(const float* line) { __builtin_prefetch(line, 0, /*to L2*/ 2); }

HWY_INLINE void Advance(Lookahead& ahead) {
  for (int64_t left = ahead.lines_in_round; left > 0 && ahead.rows > 0; --left) {
    PrefetchFar(ahead.rest.data + ahead.column);
    ahead.column += kLine;
    if (ahead.column < ahead.columns) continue;
    ahead.column = 0;
    ahead.rest.data += ahead.rest.stride;
    --ahead.rows;
  }
}

HWY_INLINE void PrefetchRows(ConstTile tile, int rows, int64_t columns) {
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; i += kLine) PrefetchFar(tile.Row(r) + i);
  }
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
  const int64_t within =
      product.has_native_panels ? column % kNativeColumns : column % kPanelColumns;
  const int64_t panel =
      product.has_native_panels ? column / kNativeColumns : column / kPanelColumns;
  const float* b = product.b.data + panel * product.panel_stride + within;
  const Tile c = product.c.From(row, column);
  const bool adds = product.addend.data != nullptr;
  const ConstTile addend = adds ? product.addend.From(row, column) : c;

  const bool prefetches = !product.lookaheads.empty();
  const bool prefetches_a = prefetches && column == 0 && !product.transpose_a;
  if (prefetches) PrefetchRows(c.From(kRows), kRows, kVectors * kLanes);
  if (prefetches && addend.data != c.data)
    PrefetchRows(addend.From(kRows), kRows, kVectors * kLanes);

  Vec sums[kSums];
#pragma GCC unroll 24
  for (int i = 0; i < kSums; ++i) sums[i] = Splat(0);
  for (int64_t done = 0; done < product.k; done += kRoundSteps) {
    for (Lookahead& ahead : product.lookaheads) Advance(ahead);
    if (prefetches_a) PrefetchRows({a + kRows * row_step, row_step}, kRows, kRoundSteps);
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

int64_t NativePanelColumns() { return kNativeColumns; }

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

HWY_EXPORT(NativePanelColumns);
int64_t NativePanelColumns() { return HWY_DYNAMIC_DISPATCH(NativePanelColumns)(); }

HWY_EXPORT(Multiply);
void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }

}  // namespace partita::cpu::simd
#endif
