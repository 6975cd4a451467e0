// A thread keeps to one pack of channels and goes down the rows, so what belongs to a channel stays
// in its registers, and a warp reads adjacent memory.
#include <algorithm>

#include "runtime/cuda/kernels/batch_norm.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/grid.cuh"

namespace partita::cuda {
namespace {

// Loads that a thread starts before it needs the first.
constexpr int kPacksInFlight = 4;
// Blocks that sum should all run at once, and leave little for the second kernel to add.
constexpr int64_t kSummingBlocks = 512;
constexpr int64_t kMappingBlocks = 4096;

// Each block takes a strip of the columns, and one of `parts` shares of the rows.
struct ChannelGrid {
  ChannelGrid(ChannelsShape shape, DType dtype, int64_t blocks_wanted)
      : rows(shape.rows), channels(shape.channels), columns(channels / PackSize(dtype, channels)) {
    while (across < std::min<int64_t>(columns, kWarpSize)) across *= 2;
    strips = (columns + across - 1) / across;
    const int64_t most = rows / (kBlockSize / across * kPacksInFlight);
    parts = std::max<int64_t>(std::min(blocks_wanted / strips, most), 1);
  }

  int64_t blocks() const { return strips * parts; }

  __device__ int Down() const { return kBlockSize / across; }
  __device__ int64_t ColumnOf(int64_t block) const {
    return block % strips * across + threadIdx.x % across;
  }
  __device__ int64_t FirstRowOf(int64_t block) const {
    return block / strips * Down() + threadIdx.x / across;
  }

  // Calls visit(offset, a's pack, b's pack) for each of the thread's packs.
  template <typename P, typename Visitor>
  __device__ void ForEachRow(int64_t block, const P* a, const P* b, const Visitor& visit) const {
    const int64_t step = parts * Down() * columns;
    const int64_t end = rows * columns;
    for (int64_t at = FirstRowOf(block) * columns + ColumnOf(block); at < end;
         at += kPacksInFlight * step) {
      P from_a[kPacksInFlight];
      P from_b[kPacksInFlight];
      for (int r = 0; r < kPacksInFlight; ++r) {
        from_a[r] = LoadPackIf<P>(at + r * step < end, a, at + r * step);
        from_b[r] = LoadPackIf<P>(at + r * step < end && b != nullptr, b, at + r * step);
      }
      for (int r = 0; r < kPacksInFlight; ++r) {
        if (at + r * step < end) visit(at + r * step, from_a[r], from_b[r]);
      }
    }
  }

  int64_t rows, channels;
  int64_t columns;  // Packs in a row.
  int across = 1;   // A block's threads along a row.
  int64_t strips = 1;
  int64_t parts = 1;
};

// For each channel, the sums of w and of w (x - mean), where w is dy or else x - mean.
struct ChannelTerms {
  In x;
  In dy;
  const float* mean;  // Null stands for zeros.
};

// Writes [2, channels, parts].
template <typename P, bool kHasDy>
struct SumChannelParts {
  ChannelGrid grid;
  ChannelTerms terms;
  double* parts;

  __device__ void operator()(int64_t block) const {
    const auto* x = static_cast<const P*>(terms.x.data);
    const auto* dy = kHasDy ? static_cast<const P*>(terms.dy.data) : nullptr;
    const int64_t column = grid.ColumnOf(block);
    float shift[P::kSize] = {};
    float first[P::kSize] = {};
    float second[P::kSize] = {};
    int64_t count = 0;
    if (column < grid.columns && grid.FirstRowOf(block) < grid.rows) {
      // Squares about zero would cancel in float32, so they are summed about a value near the mean.
      const P own = x[grid.FirstRowOf(block) * grid.columns + column];
      for (int i = 0; i < P::kSize; ++i) {
        shift[i] = terms.mean == nullptr ? own[i] : terms.mean[column * P::kSize + i];
      }
      grid.ForEachRow(block, x, dy, [&](int64_t, P of_x, P of_dy) {
        ++count;
        for (int i = 0; i < P::kSize; ++i) {
          const float deviation = of_x[i] - shift[i];
          const float weight = kHasDy ? of_dy[i] : deviation;
          first[i] += weight;
          second[i] += weight * deviation;
        }
      });
    }
    __shared__ double sums[2][kBlockSize];
    for (int i = 0; i < P::kSize; ++i) {
      const double back = terms.mean == nullptr ? shift[i] : 0.0;
      sums[0][threadIdx.x] = first[i] + count * back;
      sums[1][threadIdx.x] = second[i] + back * (2.0 * first[i] + count * back);
      __syncthreads();
      // The block's first two rows of threads take a sum each.
      const int which = threadIdx.x / grid.across;
      if (which < 2 && column < grid.columns) {
        double total = 0;
        for (int t = threadIdx.x % grid.across; t < kBlockSize; t += grid.across) {
          total += sums[which][t];
        }
        const int64_t result = which * grid.channels + column * P::kSize + i;
        parts[result * grid.parts + block / grid.strips] = total;
      }
      __syncthreads();
    }
  }
};

// Without a mean, `second` is about the channel's own. `first` may be absent.
template <bool kHasDy>
void SumChannels(const Operands& operands, ChannelsShape shape, const ChannelTerms& terms,
                 Out first, Out second) {
  const ChannelGrid grid(shape, terms.x.dtype, kSummingBlocks);
  auto* parts = static_cast<double*>(operands.workspace);
  WithPack(terms.x.dtype, grid.channels / grid.columns, [&](auto pack) {
    LaunchTeams<kBlockSize, /*kResident=*/kHasDy ? 2 : 4>(
        operands.stream, grid.blocks(),
        SumChannelParts<decltype(pack), kHasDy>{grid, terms, parts});
  });
  const bool centres = terms.mean == nullptr;
  WarpForEach(operands.stream, grid.channels, [=] __device__(int64_t channel) {
    double sums[2] = {};
    for (int which = 0; which < 2; ++which) {
      const double* own = parts + (which * grid.channels + channel) * grid.parts;
      for (int64_t part = Lane(); part < grid.parts; part += kWarpSize) sums[which] += own[part];
      sums[which] = WarpReduce(Reduction::kSum, sums[which]);
    }
    if (Lane() != 0) return;
    if (centres) sums[1] = scalar::Max(sums[1] - sums[0] * sums[0] / grid.rows, 0.0);
    if (first.data != nullptr) Store(first, channel, sums[0]);
    Store(second, channel, sums[1]);
  });
}

// result = gain (x - mean) + bias + weight dy. With a variance, the gain is over its root.
struct ChannelMap {
  In x, dy;
  const float *mean, *gain, *bias, *weight, *variance;
  float epsilon;
  Out result;
};

template <typename P, bool kHasDy>
struct MapChannelStrips {
  ChannelGrid grid;
  ChannelMap map;

  __device__ void operator()(int64_t block) const {
    const int64_t column = grid.ColumnOf(block);
    if (column >= grid.columns) return;
    float mean[P::kSize], gain[P::kSize], bias[P::kSize], weight[P::kSize];
    for (int i = 0; i < P::kSize; ++i) {
      const int64_t c = column * P::kSize + i;
      mean[i] = map.mean[c];
      gain[i] = kHasDy ? map.gain[c] : map.gain[c] * scalar::Rsqrt(map.variance[c] + map.epsilon);
      bias[i] = map.bias[c];
      weight[i] = kHasDy ? map.weight[c] : 0.0F;
    }
    const auto* dy = kHasDy ? static_cast<const P*>(map.dy.data) : nullptr;
    grid.ForEachRow(block, static_cast<const P*>(map.x.data), dy, [&](int64_t at, P x, P of_dy) {
      for (int i = 0; i < P::kSize; ++i) {
        const float value = gain[i] * (x[i] - mean[i]) + bias[i];
        x.Set(i, kHasDy ? value + weight[i] * of_dy[i] : value);
      }
      static_cast<P*>(map.result.data)[at] = x;
    });
  }
};

template <bool kHasDy>
void MapChannels(cudaStream_t stream, ChannelsShape shape, const ChannelMap& map) {
  const ChannelGrid grid(shape, map.x.dtype, kMappingBlocks);
  WithPack(map.x.dtype, grid.channels / grid.columns, [&](auto pack) {
    BlockForEach(stream, grid.blocks(), MapChannelStrips<decltype(pack), kHasDy>{grid, map});
  });
}

const float* ChannelVector(const Operands& operands, int input) {
  return static_cast<const float*>(operands.in[input].data);
}

}  // namespace

int64_t ChannelSumsWorkspaceBytes(ChannelsShape shape, DType dtype) {
  return 2 * shape.channels * ChannelGrid(shape, dtype, kSummingBlocks).parts * sizeof(double);
}

void LaunchBatchMoments(const Operands& operands, ChannelsShape shape) {
  SumChannels<false>(operands, shape, {.x = operands.in[0]}, operands.out[0], operands.out[1]);
}

void LaunchSquaredDeviation(const Operands& operands, ChannelsShape shape) {
  SumChannels<false>(operands, shape, {.x = operands.in[0], .mean = ChannelVector(operands, 1)},
                     Out(), operands.out[0]);
}

void LaunchBatchNormSums(const Operands& operands, ChannelsShape shape) {
  SumChannels<true>(operands, shape, {operands.in[1], operands.in[0], ChannelVector(operands, 2)},
                    operands.out[0], operands.out[1]);
}

void LaunchBatchNorm(const Operands& operands, ChannelsShape shape, float epsilon) {
  MapChannels<false>(operands.stream, shape,
                     {.x = operands.in[0],
                      .mean = ChannelVector(operands, 3),
                      .gain = ChannelVector(operands, 1),
                      .bias = ChannelVector(operands, 2),
                      .variance = ChannelVector(operands, 4),
                      .epsilon = epsilon,
                      .result = operands.out[0]});
}

void LaunchBatchNormGrad(const Operands& operands, ChannelsShape shape) {
  MapChannels<true>(operands.stream, shape,
                    {.x = operands.in[1],
                     .dy = operands.in[0],
                     .mean = ChannelVector(operands, 2),
                     .gain = ChannelVector(operands, 4),
                     .bias = ChannelVector(operands, 5),
                     .weight = ChannelVector(operands, 3),
                     .result = operands.out[0]});
}

}  // namespace partita::cuda
