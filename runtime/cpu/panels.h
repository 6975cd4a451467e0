#pragma once

// The blocks in which products pack their second operand, for simd::Multiply.

#include <cstdint>

#include "graph/arithmetic.h"
#include "runtime/cpu/simd/floats.h"

namespace partita::cpu {

// The size of even pieces of at most about `most`, in multiples of `grain`.
inline int64_t EvenPiece(int64_t size, int64_t most, int64_t grain) {
  return RoundUp(CeilDiv(size, CeilDiv(size, most)), grain);
}

// The columns of even blocks of this depth, each of which fits half of the second-level cache.
int64_t BlockColumns(int64_t columns, int64_t depth);

// A product's second operand, from some element on.
struct RightOperand {
  RightOperand From(int64_t depth, int64_t column) const {
    return {values + (transposed ? column * stride + depth : depth * stride + column), stride,
            transposed};
  }

  simd::ConstFloats values;
  int64_t stride = 0;
  bool transposed = false;  // It holds [columns, depth].
};

// Writes a panel of [depth, simd::NativePanelColumns()] for each so many columns, in float32.
void PackPanels(const RightOperand& from, int64_t depth, int64_t columns, float* to);

}  // namespace partita::cpu
