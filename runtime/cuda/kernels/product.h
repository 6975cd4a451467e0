#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// `batch` dense row-major products c[m,n] = a[m,k] b[k,n]. A transposed a is stored as [k,m], and a
// transposed b as [n,k].
struct ProductShape {
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  bool a_transposed = false;
  bool b_transposed = false;
};

// cuBLASLt has no int64.
void LaunchIntegerProduct(cudaStream_t stream, const ProductShape& shape, const int64_t* a,
                          const int64_t* b, int64_t* c);

}  // namespace partita::cuda
