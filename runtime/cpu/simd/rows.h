#pragma once

#include <cstdint>

#include "runtime/cpu/simd/floats.h"

namespace partita::cpu::simd {

// Operators on one row of `size` elements. A row of output may be that of any input.

void Softmax(ConstFloats x, Floats y, int64_t size);
void SoftmaxGrad(ConstFloats dy, ConstFloats y, Floats dx, int64_t size);

// The same down each of `columns` neighbouring columns, whose elements are `stride` apart.
void SoftmaxColumns(ConstFloats x, Floats y, int64_t size, int64_t stride, int64_t columns);
void SoftmaxGradColumns(ConstFloats dy, ConstFloats y, Floats dx, int64_t size, int64_t stride,
                        int64_t columns);

// The sum of exp(x - shift).
double SumOfExps(ConstFloats x, float shift, int64_t size);
// The sum of x - shift.
double SumOfShifted(ConstFloats x, float shift, int64_t size);
// y = factor * exp(x - shift) + offset.
void ScaledExps(ConstFloats x, float shift, float factor, float offset, Floats y, int64_t size);

// The operators below take many rows at once, as a call can cost more than a short row does.

struct Norm {
  ConstFloats scale;
  ConstFloats bias;  // May be null.
  float epsilon = 0;
  bool rms = false;  // The mean is taken to be 0.
  int64_t width = 0;
};

void LayerNorm(const Norm& norm, ConstFloats x, Floats y, int64_t rows);
// Adds `addend`, unless it is null, to `dx`, and the rows' part to `dscale` and `dbias`.
void LayerNormGrad(const Norm& norm, ConstFloats dy, ConstFloats x, ConstFloats addend, Floats dx,
                   float* dscale, float* dbias, int64_t rows);

// Rows that follow each other, as do their rows of the tables, unless a step is 0.
struct Rotation {
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  ConstFloats cos;
  ConstFloats sin;
  void* y = nullptr;
  int64_t width = 0;
  int64_t cos_step = 0;
  int64_t sin_step = 0;
  bool adjoint = false;
};

// From the given row of x and y, and those of the tables.
void Rotary(const Rotation& rotation, int64_t first, int64_t cos_row, int64_t sin_row,
            int64_t rows);

// One row of each table, of twice the `pairs`, for a token at `position`.
void RotaryTables(int64_t position, const float* frequencies, float amplitude, int64_t pairs,
                  float* cos, float* sin);

}  // namespace partita::cpu::simd
