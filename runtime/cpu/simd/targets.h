#pragma once

// Comes before any Highway header. It leaves SSE2, AVX2 and AVX-512: the targets between and
// beyond those add nothing that these loops use, and each one would be compiled.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)

// clang-tidy cannot parse GCC's intrinsics, so it checks these loops on Highway's portable target.
#ifdef __clang_analyzer__
#define HWY_COMPILE_ONLY_EMU128
#define HWY_DISABLE_CACHE_CONTROL
#endif
