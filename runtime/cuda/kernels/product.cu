#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {

void LaunchIntegerProduct(cudaStream_t stream, const ProductShape& shape, const int64_t* a,
                          const int64_t* b, int64_t* c) {
  ThreadForEach(stream, shape.batch * shape.m * shape.n, [=] __device__(int64_t at) {
    const int64_t j = at % shape.n;
    const int64_t i = at / shape.n % shape.m;
    const int64_t item = at / shape.n / shape.m;
    const int64_t* left = a + item * shape.m * shape.k;
    const int64_t* right = b + item * shape.k * shape.n;
    int64_t sum = 0;
    for (int64_t t = 0; t < shape.k; ++t) {
      const int64_t x = left[shape.a_transposed ? t * shape.m + i : i * shape.k + t];
      const int64_t y = right[shape.b_transposed ? j * shape.k + t : t * shape.n + j];
      sum = scalar::Add(sum, scalar::Mul(x, y));
    }
    c[at] = sum;
  });
}

}  // namespace partita::cuda
