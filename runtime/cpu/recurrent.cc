#include "runtime/cpu/recurrent.h"

#include <algorithm>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {

void SumParts(float* parts, int64_t count, int64_t size, simd::Floats to, int threads) {
  constexpr int64_t kPiece = 2048;  // Whose sums stay in the first-level cache.
  Parallel(threads, CeilDiv(size, kPiece), kPiece * count).ForEach([&](int64_t piece) {
    float* sums = parts + piece * kPiece;
    const int64_t length = std::min(kPiece, size - piece * kPiece);
    for (int64_t part = 1; part < count; ++part) {
      for (int64_t i = 0; i < length; ++i) sums[i] += sums[part * size + i];
    }
    simd::Convert({sums}, to + piece * kPiece, length, 1);
  });
}

}  // namespace partita::cpu
