#pragma once

// E4M3, as in Micikevicius et al., "FP8 Formats for Deep Learning" (2022): a sign, 4 bits of
// exponent and 3 of fraction. It has no infinity, and its largest number is 448. The reference and
// both back ends share these functions, and NVRTC compiles them without a standard library.

#include <cstdint>

#include "ops_info/ops/host_device.h"

namespace partita::fp8 {

inline constexpr uint32_t kMagnitudeBits = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kNaNBits = 0x7FC00000;
inline constexpr uint32_t kNaNCode = 0x7F;

PARTITA_HOST_DEVICE uint32_t BitsOf(float x) { return __builtin_bit_cast(uint32_t, x); }
PARTITA_HOST_DEVICE float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Rounds to the nearest number, ties to even, and saturates.
PARTITA_HOST_DEVICE uint8_t Encode(float x) {
  const uint32_t magnitude = BitsOf(x) & kMagnitudeBits;
  // A float near 2^14 has steps of 2^-9, as the subnormal numbers have, so the sum rounds to them.
  const uint32_t subnormal = BitsOf(FloatOf(magnitude) + 0x1p14F) - BitsOf(0x1p14F);
  const uint32_t normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const uint32_t code = magnitude < BitsOf(0x1p-6F) ? subnormal
                        : normal < kNaNCode         ? normal
                                                    : kNaNCode - 1;
  return magnitude > kInfinityBits ? kNaNCode : code | (BitsOf(x) >> 24 & 0x80);
}

PARTITA_HOST_DEVICE float Decode(uint8_t code) {
  const uint32_t magnitude = code & 0x7F;
  const float value = magnitude == kNaNCode ? FloatOf(kNaNBits)
                      : magnitude < 8       ? static_cast<float>(magnitude) * 0x1p-9F
                                            : FloatOf((magnitude + ((127 - 7) << 3)) << 20);
  return code == magnitude ? value : -value;
}

// The least power of two that takes a block's largest magnitude, given as a float's bits, to 448 or
// less. A block that is not finite gets NaN, so that its products are not finite either.
PARTITA_HOST_DEVICE float ScaleFor(uint32_t largest) {
  // Under this one, the least code still stands for a normal float.
  constexpr uint32_t kLeastExponent = 10;
  // 448 is 1.75 * 2^8, and a fraction above 0.75 carries into the exponent.
  const uint32_t exponent = (largest + 0x1FFFFF) >> 23;
  return FloatOf(largest >= kInfinityBits        ? kNaNBits
                 : exponent < kLeastExponent + 8 ? kLeastExponent << 23
                                                 : (exponent - 8) << 23);
}

}  // namespace partita::fp8
