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

struct Norm {
  ConstFloats scale;
  ConstFloats bias;  // May be null.
  float epsilon = 0;
  bool rms = false;  // The mean is taken to be 0.
};

void LayerNorm(Norm norm, ConstFloats x, Floats y, int64_t size);
// Adds the row's part to `dscale` and `dbias`.
void LayerNormGrad(Norm norm, ConstFloats dy, ConstFloats x, Floats dx, float* dscale, float* dbias,
                   int64_t size);

void Rotary(ConstFloats x, ConstFloats cos, ConstFloats sin, bool adjoint, Floats y, int64_t size);

}  // namespace partita::cpu::simd
