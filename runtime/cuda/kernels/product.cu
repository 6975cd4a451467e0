#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {
namespace {

template <typename P>
void FinishPacks(cudaStream_t stream, const Finishing& left) {
  ThreadForEach(stream, left.count / P::kSize, [=] __device__(int64_t at) {
    P values = static_cast<const P*>(left.z)[at];
    if (left.bias != nullptr) {
      const P bias = static_cast<const P*>(left.bias)[at % (left.columns / P::kSize)];
      for (int i = 0; i < P::kSize; ++i) values.Set(i, values[i] + bias[i]);
      static_cast<P*>(left.z)[at] = values;
    }
    const Activation activation = left.activation;
    if (activation == Activation::kGeluTanhGrad) {
      const P x = static_cast<const P*>(left.saved)[at];
      for (int i = 0; i < P::kSize; ++i) values.Set(i, scalar::GeluTanhGrad(values[i], x[i]));
    } else if (activation == Activation::kGeluTanh) {
      for (int i = 0; i < P::kSize; ++i) values.Set(i, scalar::GeluTanh(values[i]));
    } else if (activation == Activation::kGelu) {
      for (int i = 0; i < P::kSize; ++i) values.Set(i, scalar::Gelu(values[i]));
    } else if (activation == Activation::kRelu) {
      for (int i = 0; i < P::kSize; ++i) values.Set(i, scalar::Relu(values[i]));
    }
    static_cast<P*>(left.y)[at] = values;
  });
}

}  // namespace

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

void LaunchFinishing(cudaStream_t stream, const Finishing& left) {
  if (left.activation == Activation::kNone && left.bias == nullptr && left.z == left.y) return;
  WithPack(left.dtype, PackSize(left.dtype, left.columns),
           [&](auto pack) { FinishPacks<decltype(pack)>(stream, left); });
}

void LaunchZeroBox(cudaStream_t stream, int64_t count, const Indexer& box, Out target) {
  ThreadForEach(stream, count, [=] __device__(int64_t i) { Store(target, box(i), 0.0F); });
}

}  // namespace partita::cuda
