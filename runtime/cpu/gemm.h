#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/simd/map.h"

namespace partita::cpu {

// c[batch,m,n] = a[batch,m,k] * b[batch,k,n], all dense.
struct Gemm {
  DType dtype = DType::kFloat32;
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool transpose_a = false;  // `a` holds [batch,k,m].
  bool transpose_b = false;  // `b` holds [batch,n,k].
};

// What follows a product while it is in the cache. The operands are FusedMatMul's.
struct Epilogue {
  bool has_bias = false;  // Of n elements.
  bool has_addend = false;
  simd::Map activation = nullptr;  // Of the sum and, if it takes two, of the last input.
};

// For f32. The thread count changes no bit of the result.
std::unique_ptr<Kernel> PrepareBlockedGemm(const Gemm& gemm, const Epilogue& epilogue, int threads);

}  // namespace partita::cpu
