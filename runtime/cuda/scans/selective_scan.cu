// A thread for each state of each channel first walks its whole row, and leaves the state at each
// chunk's start. All chunks then run side by side, a warp to each band of channels.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/scans/launchers.h"

namespace partita::cuda {
namespace {

constexpr int kScanChunk = SelectiveScanGpuLayout::kChunk;
static_assert(SelectiveScanGpuLayout::kBand == kWarpSize);

// One channel over one chunk. What lies past the row, or past the channels, is zero.
struct ChannelTokens {
  float values[kScanChunk];
  float steps[kScanChunk];
  uint32_t follows;  // A bit for each token.

  __device__ float Decay(int t, float exponent) const {
    return (follows >> t & 1) != 0 ? expf(steps[t] * exponent) : 0.0F;
  }
};

struct SelectiveScanJob {
  SelectiveScanDescription sizes;
  SelectiveScanGpuLayout layout;
  TokenLinks links;
  In x;
  const float* steps;
  const float* exponents;
  In writes;
  In reads;
  In dy;
  Out result;  // Or the input's gradient.
  float* of_steps;
  float* workspace;

  __device__ int TokensOf(int64_t chunk) const {
    const int64_t left = sizes.length - chunk * kScanChunk;
    return left < kScanChunk ? static_cast<int>(left) : kScanChunk;
  }

  __device__ void LoadChannel(In from, int64_t first, int count, int64_t channel,
                              float (&to)[kScanChunk]) const {
#pragma unroll
    for (int t = 0; t < kScanChunk; ++t) {
      const bool exists = t < count && channel < sizes.channels;
      to[t] = exists ? Load(from, (first + t) * sizes.channels + channel) : 0.0F;
    }
  }

  __device__ ChannelTokens LoadTokens(In values, int64_t first, int count, int64_t channel) const {
    ChannelTokens tokens;
    LoadChannel(values, first, count, channel, tokens.values);
    LoadChannel({steps, DType::kFloat32}, first, count, channel, tokens.steps);
    tokens.follows = 0;
#pragma unroll 1
    for (int t = 0; t < count; ++t) tokens.follows |= (links.Follows(first + t) ? 1U : 0U) << t;
    return tokens;
  }

  __device__ float OfState(In from, int64_t first, int t, int count, int64_t n) const {
    return t < count ? Load(from, (first + t) * sizes.states + n) : 0.0F;
  }

  __device__ float& Kept(int64_t place, int64_t row, int64_t chunk, int64_t n,
                         int64_t channel) const {
    return workspace[place + ((row * layout.chunks + chunk) * sizes.states + n) * sizes.channels +
                     channel];
  }
};

// An item is one state of one channel in one row. In reverse, it carries the state's gradient.
template <bool kReverse>
struct CarryScanState {
  SelectiveScanJob job;

  __device__ void operator()(int64_t item) const {
    const int64_t channel = item % job.sizes.channels;
    const int64_t n = item / job.sizes.channels % job.sizes.states;
    const int64_t row = item / job.sizes.channels / job.sizes.states;
    const float exponent = job.exponents[channel * job.sizes.states + n];
    float state = 0;
    for (int64_t done = 0; done < job.layout.chunks; ++done) {
      const int64_t chunk = kReverse ? job.layout.chunks - 1 - done : done;
      job.Kept(kReverse ? job.layout.state_gradients : job.layout.states, row, chunk, n, channel) =
          state;
      const int64_t first = row * job.sizes.length + chunk * kScanChunk;
      const int count = job.TokensOf(chunk);
      const ChannelTokens tokens = job.LoadTokens(kReverse ? job.dy : job.x, first, count, channel);
#pragma unroll
      for (int i = 0; i < kScanChunk; ++i) {
        const int t = kReverse ? kScanChunk - 1 - i : i;
        const float added =
            job.OfState(kReverse ? job.reads : job.writes, first, t, count, n) * tokens.values[t];
        const float decay = tokens.Decay(t, exponent);
        state = kReverse ? (state + added) * decay : state * decay + added;
      }
    }
  }
};

// An item is one band of channels over one chunk.
template <bool kBackward>
struct FinishScanChunk {
  SelectiveScanJob job;

  __device__ void operator()(int64_t item) const {
    const SelectiveScanDescription& sizes = job.sizes;
    const int64_t band = item % job.layout.bands;
    const int64_t chunk = item / job.layout.bands % job.layout.chunks;
    const int64_t row = item / job.layout.bands / job.layout.chunks;
    const int64_t channel = band * kWarpSize + Lane();
    const bool exists = channel < sizes.channels;
    const int64_t first = row * sizes.length + chunk * kScanChunk;
    const int count = job.TokensOf(chunk);
    const ChannelTokens tokens = job.LoadTokens(job.x, first, count, channel);
    float dy[kScanChunk];
    if (kBackward) job.LoadChannel(job.dy, first, count, channel, dy);
    float results[kScanChunk] = {};
    float of_steps[kScanChunk] = {};

#pragma unroll 1
    for (int64_t n = 0; n < sizes.states; ++n) {
      const float exponent = exists ? job.exponents[channel * sizes.states + n] : 0.0F;
      float states[kScanChunk + 1];
      float decays[kScanChunk];
      states[0] = exists ? job.Kept(job.layout.states, row, chunk, n, channel) : 0.0F;
#pragma unroll
      for (int t = 0; t < kScanChunk; ++t) {
        decays[t] = tokens.Decay(t, exponent);
        states[t + 1] =
            decays[t] * states[t] + job.OfState(job.writes, first, t, count, n) * tokens.values[t];
        if (!kBackward) results[t] += job.OfState(job.reads, first, t, count, n) * states[t + 1];
      }
      if (!kBackward) continue;

      float dh = exists ? job.Kept(job.layout.state_gradients, row, chunk, n, channel) : 0.0F;
      float of_exponent = 0;
#pragma unroll
      for (int t = kScanChunk - 1; t >= 0; --t) {
        dh += job.OfState(job.reads, first, t, count, n) * dy[t];
        results[t] += dh * job.OfState(job.writes, first, t, count, n);
        const float of_write = WarpSum(dh * tokens.values[t]);
        const float of_read = WarpSum(states[t + 1] * dy[t]);
        if (Lane() == 0 && t < count) {
          const int64_t at = (band * sizes.tokens() + first + t) * sizes.states + n;
          job.workspace[job.layout.write_parts + at] = of_write;
          job.workspace[job.layout.read_parts + at] = of_read;
        }
        dh *= decays[t];
        of_steps[t] += dh * states[t] * exponent;
        of_exponent += dh * states[t] * tokens.steps[t];
      }
      // This chunk's part of the exponent's gradient takes the place of its state.
      if (exists) job.Kept(job.layout.states, row, chunk, n, channel) = of_exponent;
    }

#pragma unroll
    for (int t = 0; t < kScanChunk; ++t) {
      if (!exists || t >= count) continue;
      Store(job.result, (first + t) * sizes.channels + channel, results[t]);
      if (kBackward) job.of_steps[(first + t) * sizes.channels + channel] = of_steps[t];
    }
  }
};

}  // namespace

void LaunchSelectiveScan(const Operands& operands, const SelectiveScanDescription& sizes) {
  using Of = SelectiveScanDescription;
  const SelectiveScanGpuLayout layout(sizes);
  auto* workspace = static_cast<float*>(operands.workspace);
  const SelectiveScanJob job = {sizes,
                                layout,
                                sizes.LinksOf(operands.all_in),
                                operands.in[Of::kInput],
                                static_cast<const float*>(operands.in[Of::kSteps].data),
                                static_cast<const float*>(operands.in[Of::kExponents].data),
                                operands.in[Of::kWrites],
                                operands.in[Of::kReads],
                                operands.in[sizes.result_gradient_input()],
                                operands.out[0],
                                static_cast<float*>(operands.out[Of::kSteps].data),
                                workspace};
  const cudaStream_t stream = operands.stream;
  const int64_t lines = sizes.batch * sizes.states * sizes.channels;
  const int64_t chunks = sizes.batch * layout.chunks;
  ThreadForEach(stream, lines, CarryScanState<false>{job});
  if (!sizes.backward)
    return WarpForEach(stream, chunks * layout.bands, FinishScanChunk<false>{job});
  ThreadForEach(stream, lines, CarryScanState<true>{job});
  WarpForEach(stream, chunks * layout.bands, FinishScanChunk<true>{job});
  LaunchSumOfParts(stream, {workspace + layout.states, chunks, sizes.states, sizes.channels},
                   operands.out[Of::kExponents]);
  const int64_t size = sizes.tokens() * sizes.states;
  LaunchSumOfParts(stream, {workspace + layout.write_parts, layout.bands, size},
                   {operands.all_out[Of::kWrites], job.x.dtype});
  LaunchSumOfParts(stream, {workspace + layout.read_parts, layout.bands, size},
                   {operands.all_out[Of::kReads], job.x.dtype});
}

}  // namespace partita::cuda
