// A thread takes one pack of channels at one position. Offsets here count packs.
#include <cmath>
#include <type_traits>

#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/cuda/kernels/pooling.h"

namespace partita::cuda {
namespace {

// The two directions in which a window's taps link elements. Along one dimension, `ForEach` calls
// visit(linked position, tap) in the taps' order.
struct OutputToInputs {
  __device__ static int From(const PoolShape::Dim& dim) { return dim.output; }
  __device__ static int To(const PoolShape::Dim& dim) { return dim.input; }

  __device__ OutputToInputs(const PoolShape::Dim& dim, int output)
      : dim(dim), start(output * dim.stride - dim.pad) {}

  template <typename Visitor>
  __device__ void ForEach(const Visitor& visit) const {
    for (int tap = 0; tap < dim.kernel; ++tap) {
      const int input = start + tap * dim.dilation;
      if (input >= 0 && input < dim.input) visit(input, tap);
    }
  }

  const PoolShape::Dim& dim;
  int start;
};

struct InputToOutputs {
  __device__ static int From(const PoolShape::Dim& dim) { return dim.input; }
  __device__ static int To(const PoolShape::Dim& dim) { return dim.output; }

  __device__ InputToOutputs(const PoolShape::Dim& dim, int input)
      : dim(dim), padded(input + dim.pad), last(scalar::Min(padded / dim.stride, dim.output - 1)) {}

  template <typename Visitor>
  __device__ void ForEach(const Visitor& visit) const {
    const int reach = (dim.kernel - 1) * dim.dilation;
#pragma unroll 1
    for (int output = last; output >= 0 && padded - output * dim.stride <= reach; --output) {
      const int within = padded - output * dim.stride;
      const int tap = dim.dilation == 1 ? within : within / dim.dilation;
      if (tap * dim.dilation == within) visit(output, tap);
    }
  }

  const PoolShape::Dim& dim;
  int padded;
  int last;  // Of the windows that start at or before it.
};

// Calls visit(offset, tap) for the packs linked to the one at `offset`, in the taps' order.
template <typename Link, typename P, typename Visitor>
__device__ void ForEachLinked(const PoolShape& shape, int64_t offset, const Visitor& visit) {
  const PoolShape::Dim* dims = shape.dims;
  const int64_t columns = shape.channels / P::kSize;
  const int64_t column = offset % columns;
  offset /= columns;
  int at[3];
  for (int d = 2; d >= 0; --d) {
    at[d] = offset % Link::From(dims[d]);
    offset /= Link::From(dims[d]);
  }
  const int64_t item = offset;
  const Link depths(dims[0], at[0]), rows(dims[1], at[1]), places(dims[2], at[2]);
  depths.ForEach([&](int depth, int i) {
    rows.ForEach([&](int row, int j) {
      const int64_t line = (item * Link::To(dims[0]) + depth) * Link::To(dims[1]) + row;
      places.ForEach([&](int along, int k) {
        visit((line * Link::To(dims[2]) + along) * columns + column,
              (i * dims[1].kernel + j) * dims[2].kernel + k);
      });
    });
  });
}

// For each channel of a window, the tap of its first maximum or last NaN; -1 if all is padding.
template <typename P>
using Winners = Pack<std::conditional_t<P::kSize == 1, int32_t, int8_t>, P::kSize>;

// Windows with more taps than a byte can tell apart go unpacked.
int WinnersPackSize(const PoolShape& shape, DType dtype) {
  const int64_t taps = int64_t{shape.dims[0].kernel} * shape.dims[1].kernel * shape.dims[2].kernel;
  return taps > INT8_MAX ? 1 : PackSize(dtype, shape.channels);
}

// Either result may be absent.
template <typename P>
void FindMaxima(cudaStream_t stream, const PoolShape& shape, const void* x, void* y,
                void* winners) {
  ThreadForEach(stream, shape.outputs() / P::kSize, [=] __device__(int64_t output) {
    float best[P::kSize];
    int winner[P::kSize];
    for (int c = 0; c < P::kSize; ++c) {
      best[c] = -INFINITY;
      winner[c] = -1;
    }
    ForEachLinked<OutputToInputs, P>(shape, output, [&](int64_t input, int tap) {
      const P values = static_cast<const P*>(x)[input];
      for (int c = 0; c < P::kSize; ++c) {
        if (winner[c] < 0 || values[c] > best[c] || std::isnan(values[c])) {
          best[c] = values[c];
          winner[c] = tap;
        }
      }
    });
    P maxima;
    Winners<P> taps;
    for (int c = 0; c < P::kSize; ++c) {
      maxima.Set(c, best[c]);
      taps.elements[c] = winner[c];
    }
    if (y != nullptr) static_cast<P*>(y)[output] = maxima;
    if (winners != nullptr) static_cast<Winners<P>*>(winners)[output] = taps;
  });
}

// With winners, only they count.
template <typename Link, typename P>
void SumLinked(const Operands& operands, const PoolShape& shape, int64_t count,
               const void* winners) {
  const void* terms = operands.in[0].data;
  void* results = operands.out[0].data;
  ThreadForEach(operands.stream, count / P::kSize, [=] __device__(int64_t offset) {
    float sums[P::kSize] = {};
    ForEachLinked<Link, P>(shape, offset, [&](int64_t linked, int tap) {
      const P values = static_cast<const P*>(terms)[linked];
      Winners<P> taps = {};
      if (winners != nullptr) taps = static_cast<const Winners<P>*>(winners)[linked];
      for (int c = 0; c < P::kSize; ++c) {
        if (winners == nullptr || taps.elements[c] == tap) sums[c] += values[c];
      }
    });
    P result;
    for (int c = 0; c < P::kSize; ++c) result.Set(c, sums[c]);
    static_cast<P*>(results)[offset] = result;
  });
}

template <typename Visitor>
void WithChannelPack(const Operands& operands, const PoolShape& shape, const Visitor& visit) {
  WithPack(operands.in[0].dtype, PackSize(operands.in[0].dtype, shape.channels), visit);
}

}  // namespace

void LaunchMaxPool(const Operands& operands, const PoolShape& shape) {
  WithChannelPack(operands, shape, [&](auto pack) {
    FindMaxima<decltype(pack)>(operands.stream, shape, operands.in[0].data, operands.out[0].data,
                               nullptr);
  });
}

int64_t MaxPoolGradWorkspaceBytes(const PoolShape& shape, DType dtype) {
  return shape.outputs() * (WinnersPackSize(shape, dtype) == 1 ? sizeof(int32_t) : sizeof(int8_t));
}

void LaunchMaxPoolGrad(const Operands& operands, const PoolShape& shape) {
  const In x = operands.in[1];
  WithPack(x.dtype, WinnersPackSize(shape, x.dtype), [&](auto pack) {
    FindMaxima<decltype(pack)>(operands.stream, shape, x.data, nullptr, operands.workspace);
    SumLinked<InputToOutputs, decltype(pack)>(operands, shape, shape.inputs(), operands.workspace);
  });
}

void LaunchSumPool(const Operands& operands, const PoolShape& shape) {
  WithChannelPack(operands, shape, [&](auto pack) {
    SumLinked<OutputToInputs, decltype(pack)>(operands, shape, shape.outputs(), nullptr);
  });
}

void LaunchSumPoolGrad(const Operands& operands, const PoolShape& shape) {
  WithChannelPack(operands, shape, [&](auto pack) {
    SumLinked<InputToOutputs, decltype(pack)>(operands, shape, shape.inputs(), nullptr);
  });
}

}  // namespace partita::cuda
