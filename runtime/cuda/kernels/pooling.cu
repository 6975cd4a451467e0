#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/pooling.h"

namespace partita::cuda {
namespace {

// The two directions in which a window's taps link elements. `Linked` is negative for no element.
struct OutputToInputs {
  __device__ static int64_t From(const PoolShape::Dim& dim) { return dim.output; }
  __device__ static int64_t To(const PoolShape::Dim& dim) { return dim.input; }
  __device__ static int64_t Linked(const PoolShape::Dim& dim, int64_t output, int64_t tap) {
    const int64_t input = output * dim.stride + tap * dim.dilation - dim.pad;
    return input < dim.input ? input : -1;
  }
};

struct InputToOutputs {
  __device__ static int64_t From(const PoolShape::Dim& dim) { return dim.input; }
  __device__ static int64_t To(const PoolShape::Dim& dim) { return dim.output; }
  __device__ static int64_t Linked(const PoolShape::Dim& dim, int64_t input, int64_t tap) {
    const int64_t start = input + dim.pad - tap * dim.dilation;
    return start % dim.stride == 0 && start / dim.stride < dim.output ? start / dim.stride : -1;
  }
};

// Visits the offsets of the elements linked to the one at `offset`, in the taps' row-major order.
template <typename Link, typename Visitor>
__device__ void ForEachLinked(const PoolShape& shape, int64_t offset, const Visitor& visit) {
  const PoolShape::Dim* dims = shape.dims;
  const int64_t channel = offset % shape.channels;
  offset /= shape.channels;
  int64_t at[3];
  for (int d = 2; d >= 0; --d) {
    at[d] = offset % Link::From(dims[d]);
    offset /= Link::From(dims[d]);
  }
  const int64_t image = offset;
  for (int64_t i = 0; i < dims[0].kernel; ++i) {
    const int64_t depth = Link::Linked(dims[0], at[0], i);
    if (depth < 0) continue;
    for (int64_t j = 0; j < dims[1].kernel; ++j) {
      const int64_t row = Link::Linked(dims[1], at[1], j);
      if (row < 0) continue;
      const int64_t line = (image * Link::To(dims[0]) + depth) * Link::To(dims[1]) + row;
      for (int64_t k = 0; k < dims[2].kernel; ++k) {
        const int64_t column = Link::Linked(dims[2], at[2], k);
        if (column >= 0) visit((line * Link::To(dims[2]) + column) * shape.channels + channel);
      }
    }
  }
}

// The offset of a window's first maximum or last NaN, or -1 if it holds only padding.
__device__ int64_t WinnerOf(const PoolShape& shape, In x, int64_t output) {
  int64_t winner = -1;
  float best = 0;
  ForEachLinked<OutputToInputs>(shape, output, [&](int64_t input) {
    const float value = Load(x, input);
    if (winner < 0 || value > best || std::isnan(value)) {
      winner = input;
      best = value;
    }
  });
  return winner;
}

template <typename Link>
void SumLinked(const Operands& operands, const PoolShape& shape, int64_t count) {
  const In terms = operands.in[0];
  const Out sums = operands.out[0];
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) {
    float sum = 0;
    ForEachLinked<Link>(shape, i, [&](int64_t linked) { sum += Load(terms, linked); });
    Store(sums, i, sum);
  });
}

}  // namespace

void LaunchMaxPool(const Operands& operands, const PoolShape& shape) {
  const In x = operands.in[0];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, shape.outputs(), [=] __device__(int64_t output) {
    const int64_t winner = WinnerOf(shape, x, output);
    Store(y, output, winner < 0 ? -INFINITY : Load(x, winner));
  });
}

void LaunchMaxPoolGrad(const Operands& operands, const PoolShape& shape) {
  const In dy = operands.in[0];
  const In x = operands.in[1];
  const Out dx = operands.out[0];
  auto* winners = static_cast<int64_t*>(operands.workspace);
  ThreadForEach(operands.stream, shape.outputs(),
                [=] __device__(int64_t output) { winners[output] = WinnerOf(shape, x, output); });
  ThreadForEach(operands.stream, shape.inputs(), [=] __device__(int64_t input) {
    float sum = 0;
    ForEachLinked<InputToOutputs>(shape, input, [&](int64_t output) {
      if (winners[output] == input) sum += Load(dy, output);
    });
    Store(dx, input, sum);
  });
}

void LaunchSumPool(const Operands& operands, const PoolShape& shape) {
  SumLinked<OutputToInputs>(operands, shape, shape.outputs());
}

void LaunchSumPoolGrad(const Operands& operands, const PoolShape& shape) {
  SumLinked<InputToOutputs>(operands, shape, shape.inputs());
}

}  // namespace partita::cuda
