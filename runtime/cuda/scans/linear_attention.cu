// Linear attention in chunks. Only the kernels that carry a state go through a row's chunks in
// turn. The others take all chunks side by side.

#include "runtime/cuda/scans/head_chunk.cuh"

namespace partita::cuda {
namespace {

// An item is one decay.
struct TakeExponentials {
  LinearAttentionJob job;

  __device__ void operator()(int64_t item) const {
    const int64_t each = kChunkTokens * job.sizes.decays;
    const HeadChunk chunk(job, item / each);
    const int at = item % each;
    const int i = at / chunk.decays;
    if (i >= chunk.rows) return;
    const int64_t place = (chunk.rate_place + i * chunk.heads) * chunk.decays + at % chunk.decays;
    chunk.own_decays()[at] =
        job.links.Follows(chunk.token + i) ? expf(job.log_decays[place]) : 0.0F;
  }
};

// An item is one channel of a chunk, or else one token, whose decays to each later one it finds.
struct MultiplyChunkDecays {
  LinearAttentionJob job;

  PARTITA_HOST_DEVICE int64_t each() const {
    return job.sizes.decays > 1 ? job.sizes.decays : kChunkTokens;
  }

  __device__ void operator()(int64_t item) const {
    const HeadChunk chunk(job, item / each());
    const int at = item % each();
    const float* __restrict__ own = chunk.own_decays();
    if (!chunk.per_channel()) {
      float* __restrict__ between = chunk.between();
      float product = 0;
      for (int i = 0; i < chunk.rows; ++i)
        between[i * kChunkTokens + at] = product = i == at ? 1.0F : product * own[i];
    }
    if (at >= chunk.decays) return;
    float* __restrict__ from_start = chunk.from_start();
    float* __restrict__ to_end = chunk.to_end();
    float forwards = 1;
    float backwards = 1;
    for (int i = 0, j = chunk.rows - 1; j >= 0; ++i, --j) {
      from_start[i * chunk.decays + at] = forwards *= own[i * chunk.decays + at];
      to_end[j * chunk.decays + at] = backwards;
      backwards *= own[j * chunk.decays + at];
    }
  }
};

// Writes the square that HeadChunk::Pairs turns into P, or into M if the `readers` are the keys.
__device__ __attribute__((noinline)) void FindPairs(const HeadChunk& chunk,
                                                    const WeighedMatrix& readers, float* square) {
  const WeighedMatrix keys = chunk.Keys();
  if (!chunk.per_channel()) {
    return chunk.Multiply({WeighedMatrix::Of(square, kChunkTokens),
                           chunk.rows,
                           chunk.rows,
                           {},
                           {{readers, keys.Transposed(), chunk.key_width}}});
  }
  // A thread lets one key decay down to its band of rows, and through it.
  constexpr int kBand = kChunkSquare / kBlockSize;
  const int j = threadIdx.x % kChunkTokens;
  const int first = threadIdx.x / kChunkTokens * kBand;
  const float* own = chunk.own_decays();
  float sums[kBand] = {};
  for (int c = 0; c < chunk.key_width && j < first + kBand && j < chunk.rows; ++c) {
    float key = keys(j, c);
    for (int i = j + 1; i < first && i < chunk.rows; ++i) key *= own[i * chunk.decays + c];
#pragma unroll
    for (int r = 0; r < kBand; ++r) {
      const int i = first + r;
      if (i < j || i >= chunk.rows) continue;
      if (i > j) key *= own[i * chunk.decays + c];
      sums[r] += key * readers(i, c);
    }
  }
#pragma unroll
  for (int r = 0; r < kBand; ++r) square[(first + r) * kChunkTokens + j] = sums[r];
  __syncthreads();
}

struct FindKeyPairs {
  LinearAttentionJob job;

  __device__ void operator()(int64_t item) const {
    const HeadChunk chunk(job, item);
    FindPairs(chunk, chunk.Keys(), chunk.corrections());
  }
};

// Turns M into N, each of whose columns is one thread's. One square has M below its diagonal, and
// the transpose of N above it.
struct SolveForCorrections {
  LinearAttentionJob job;

  __device__ void operator()(int64_t item) const {
    __shared__ float square[kChunkTokens][kChunkTokens + 1];
    __shared__ float rates[kChunkTokens];
    const HeadChunk chunk(job, item);
    const WeighedMatrix pairs = chunk.Pairs(chunk.corrections());
    const int me = threadIdx.x;
    for (int at = me; at < chunk.rows * kChunkTokens; at += kBlockSize) {
      const int i = at / kChunkTokens;
      const int j = at % kChunkTokens;
      if (j < i) square[i][j] = pairs(i, j);
    }
    if (me < chunk.rows) rates[me] = job.rates[chunk.rate_place + me * chunk.heads];
    __syncthreads();
    for (int i = me + 1; i < chunk.rows; ++i) {
      float sum = square[i][me];
      for (int j = me + 1; j < i; ++j) sum -= square[i][j] * rates[j] * square[me][j];
      square[me][i] = sum;
    }
    __syncthreads();
    for (int at = me; at < chunk.rows * kChunkTokens; at += kBlockSize) {
      const int i = at / kChunkTokens;
      const int j = at % kChunkTokens;
      chunk.corrections()[at] = j < i ? square[j][i] : 0.0F;
    }
    __syncthreads();
  }
};

// An item is one strip of a head's columns, in one row. In reverse, it carries the state's
// gradient.
template <bool kReverse>
struct CarryHeadState {
  LinearAttentionJob job;

  PARTITA_HOST_DEVICE int64_t strips() const {
    return (job.sizes.value_width + kProductTile - 1) / kProductTile;
  }

  __device__ void operator()(int64_t item) const {
    const int first_column = item % strips() * kProductTile;
    const int left = job.sizes.value_width - first_column;
    const int columns = left < kProductTile ? left : kProductTile;
    const int64_t chunks = job.layout.chunks;
    for (int64_t done = 0; done < chunks; ++done) {
      const HeadChunk chunk(job, item / strips() * chunks + (kReverse ? chunks - 1 - done : done),
                            first_column);
      if (done == 0)
        chunk.Multiply({kReverse ? chunk.OfNextState() : chunk.State(), chunk.key_width, columns});
      if (kReverse) {
        Retreat(chunk, columns);
      } else {
        Advance(chunk, columns);
      }
    }
  }

  __device__ void Advance(const HeadChunk& chunk, int columns) const {
    const int rows = chunk.rows;
    if (job.sizes.delta) {
      const WeighedMatrix erasing = chunk.Keys().Times(chunk.FromStart(), -1);
      const WeighedMatrix minus_n =
          WeighedMatrix::Of(chunk.corrections(), kChunkTokens).Times({}, -1);
      const WeighedMatrix r = chunk.Residuals();
      chunk.Multiply(
          {r, rows, columns, chunk.Values(), {{erasing, chunk.State(), chunk.key_width}}});
      chunk.Multiply({r, rows, columns, r, {{minus_n, chunk.Written(), rows}}});
    }
    if (chunk.index + 1 == job.layout.chunks) return;
    chunk.Multiply({chunk.State(1),
                    chunk.key_width,
                    columns,
                    chunk.State().Times(chunk.WholeDecay()),
                    {{chunk.Keys().Times(chunk.ToEnd()).Transposed(), chunk.Written(), rows}}});
  }

  __device__ void Retreat(const HeadChunk& chunk, int columns) const {
    const int rows = chunk.rows;
    const WeighedMatrix du = chunk.OfWritten();
    const WeighedMatrix dr = du.Times(chunk.Rates());
    const WeighedMatrix writing = chunk.Keys().Times(chunk.ToEnd());
    chunk.Multiply({du, rows, columns, du, {{writing, chunk.OfNextState(), chunk.key_width}}});
    if (job.sizes.delta) {
      const WeighedMatrix minus_n =
          WeighedMatrix::Of(chunk.corrections(), kChunkTokens).Times({}, -1);
      chunk.Multiply({du, rows, columns, du, {{minus_n.Transposed(), dr, rows}}});
    }
    if (chunk.index == 0) return;
    const WeighedMatrix reading = chunk.Queries().Times(chunk.FromStart());
    const WeighedMatrix erasing = chunk.Keys().Times(chunk.FromStart(), -1);
    chunk.Multiply({chunk.OfNextState(-1),
                    chunk.key_width,
                    columns,
                    chunk.OfNextState().Times(chunk.WholeDecay()),
                    {{reading.Transposed(), chunk.OfResult(), rows},
                     {erasing.Transposed(), dr, job.sizes.delta ? rows : 0}}});
  }
};

// An item is a worker, which takes its share of the chunks. It writes the result, or else the part
// of the gradient of U that comes from the chunk's own results.
struct ApplyQueryPairs {
  LinearAttentionJob job;

  __device__ void operator()(int64_t worker) const {
    float* square = job.ScratchOf(worker);
    for (int64_t item = worker; item < job.items(); item += job.layout.workers) {
      const HeadChunk chunk(job, item);
      FindPairs(chunk, chunk.Queries(), square);
      const WeighedMatrix pairs = chunk.Pairs(square);
      ProductSum sum = {{}, chunk.rows, chunk.value_width};
      if (job.sizes.backward) {
        sum.result = chunk.OfWritten();
        sum.terms[0] = {pairs.Transposed(), chunk.OfResult(), chunk.rows};
      } else {
        sum.result = chunk.Result();
        sum.terms[0] = {pairs, chunk.Written(), chunk.rows};
        sum.terms[1] = {chunk.Queries().Times(chunk.FromStart()), chunk.State(), chunk.key_width};
      }
      chunk.Multiply(sum);
    }
  }
};

}  // namespace

void LaunchLinearAttention(const Operands& operands, const LinearAttentionDescription& sizes) {
  using Of = LinearAttentionDescription;
  const LinearAttentionGpuLayout layout(sizes);
  const auto gradient = [&](int operand) {
    return sizes.backward ? static_cast<float*>(operands.all_out[operand]) : nullptr;
  };
  const LinearAttentionJob job = {sizes,
                                  layout,
                                  sizes.LinksOf(operands.all_in),
                                  operands.in[Of::kQueries],
                                  operands.in[Of::kKeys],
                                  operands.in[Of::kValues],
                                  static_cast<const float*>(operands.in[Of::kLogDecays].data),
                                  static_cast<const float*>(operands.in[Of::kRates].data),
                                  operands.in[sizes.result_gradient_input()],
                                  operands.out[sizes.backward ? Of::kValues : 0],
                                  gradient(Of::kLogDecays),
                                  gradient(Of::kRates),
                                  static_cast<float*>(operands.workspace)};
  const cudaStream_t stream = operands.stream;
  ThreadForEach(stream, job.items() * kChunkTokens * sizes.decays, TakeExponentials{job});
  const MultiplyChunkDecays products = {job};
  ThreadForEach(stream, job.items() * products.each(), products);
  if (sizes.delta) {
    BlockForEach(stream, job.items(), FindKeyPairs{job});
    BlockForEach(stream, job.items(), SolveForCorrections{job});
  }
  const CarryHeadState<false> carry = {job};
  const int64_t strips = sizes.batch * sizes.heads() * carry.strips();
  BlockForEach(stream, strips, carry);
  BlockForEach(stream, layout.workers, ApplyQueryPairs{job});
  if (!sizes.backward) return;

  BlockForEach(stream, strips, CarryHeadState<true>{job});
  LaunchChunkGradients(stream, job);
  const int64_t size = sizes.tokens() * sizes.key_heads * sizes.key_width;
  LaunchSumOfParts(stream, {job.workspace + layout.query_parts, layout.runs, size},
                   operands.out[Of::kQueries]);
  LaunchSumOfParts(stream, {job.workspace + layout.key_parts, layout.runs, size},
                   operands.out[Of::kKeys]);
}

}  // namespace partita::cuda
