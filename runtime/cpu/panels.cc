#include "runtime/cpu/panels.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/product.h"

namespace partita::cpu {

using simd::kPanelColumns;

int64_t BlockColumns(int64_t columns, int64_t depth) {
  const int64_t cache_bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19, 1 << 21);
  const int64_t floats = cache_bytes / 2 / sizeof(float);
  const int64_t panels = std::max<int64_t>(floats / depth / kPanelColumns, 1);
  return EvenPiece(columns, panels * kPanelColumns, kPanelColumns);
}

void PackPanels(const RightOperand& from, int64_t depth, int64_t columns, float* to) {
  const int64_t native = simd::NativePanelColumns();
  for (int64_t column = 0; column < columns; column += native) {
    const int64_t width = std::min(native, columns - column);
    const simd::ConstFloats source = from.From(0, column).values;
    float* const panel = to + column * depth;
    // Stale bits might be subnormal numbers, which stall some processors.
    if (width % simd::kMaxLanes != 0) std::fill_n(panel, depth * native, 0.0F);
    if (!from.transposed) {
      simd::ConvertBlock(source, {panel}, {depth, width, from.stride, native}, 1);
    } else if (IsHalf(source.dtype)) {
      simd::TransposeFloats(source, {panel}, {width, depth, from.stride, native});
    } else {
      simd::TransposeBits(source.data, panel, {width, depth, from.stride, native}, sizeof(float));
    }
  }
}

}  // namespace partita::cpu
