#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

// A box of a matrix on its way to another. Strides are those of rows, in elements.
struct Block {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

// to = from * factor.
void Convert(ConstFloats from, Floats to, int64_t size, float factor);
void ConvertBlock(ConstFloats from, Floats to, const Block& block, float factor);

// Writes each column of the block as a row.
void TransposeFloats(ConstFloats from, Floats to, const Block& block);
// The same for the bits of elements of 1, 2, 4 or 8 bytes.
void TransposeBits(const void* from, void* to, const Block& block, int64_t element_size);

}  // namespace partita::cpu::simd
