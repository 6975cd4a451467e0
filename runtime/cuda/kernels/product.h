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

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kGeluTanhGrad };

// What is left to do to a product z: z += bias, and then y = activation(z), or the gradient for
// dy = z at `saved`. y may be z.
struct Finishing {
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  void* z = nullptr;
  void* y = nullptr;
  Activation activation = Activation::kNone;
  const void* saved = nullptr;
  const void* bias = nullptr;
  int64_t columns = count;  // The bias's length.
};

void LaunchFinishing(cudaStream_t stream, const Finishing& finishing);

// Zeroes the `count` elements of a box.
void LaunchZeroBox(cudaStream_t stream, int64_t count, const Indexer& box, Out target);

}  // namespace partita::cuda
