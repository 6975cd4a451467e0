#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/simd/product.h"

// The transforms of Winograd's F(4x4, 3x3), as in Lavin and Gray's "Fast Algorithms for
// Convolutional Neural Networks". Each side of a convolution becomes values at 36 points, where the
// convolution is a plain product. `points` has a row for each; channels are whole vectors.
namespace partita::cpu::simd {

inline constexpr int kOutputSide = 4;
inline constexpr int kInputSide = 6;
inline constexpr int kPoints = kInputSide * kInputSide;
inline constexpr int kTaps = 9;

template <int kSide>
struct Square {
  std::array<float*, size_t{kSide} * kSide> positions;  // In row-major order.
  int64_t next = 0;  // How far on the next square lies, which is prefetched.
};

void InputToPoints(const Square<kInputSide>& input, Tile points, int64_t channels);
void PointsToOutput(ConstTile points, const Square<kOutputSide>& output, int64_t channels);
// `filters` has a row of taps for each channel, which `reversed` takes from last to first.
void FiltersToPoints(ConstTile filters, bool reversed, Tile points, int64_t channels);

// The adjoints of the last two, for the weight's gradient.
void OutputToPoints(const Square<kOutputSide>& output, Tile points, int64_t channels);
void PointsToFilters(ConstTile points, Tile filters, int64_t channels);

}  // namespace partita::cpu::simd
