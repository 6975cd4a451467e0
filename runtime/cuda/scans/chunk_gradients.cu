#include "runtime/cuda/scans/head_chunk.cuh"

namespace partita::cuda {
namespace {

constexpr int kWarpsInBlock = kBlockSize / kWarpSize;

// One block's work on one chunk of one head. All of its threads make each call.
class ChunkGradients {
 public:
  __device__ ChunkGradients(const HeadChunk& chunk, float* scratch)
      : chunk_(chunk), job_(chunk.job), rows_(chunk.rows), width_(chunk.key_width) {
    const int tile = kChunkTokens * width_;
    of_query_pairs_ = scratch;
    of_key_pairs_ = of_query_pairs_ + kChunkSquare;
    of_own_pairs_ = of_key_pairs_ + kChunkSquare;
    of_reading_ = of_own_pairs_ + kChunkTokens;
    of_erasing_ = of_reading_ + tile;
    of_writing_ = of_erasing_ + tile;
    as_later_query_ = of_writing_ + tile;
    as_later_key_ = as_later_query_ + tile;
    as_earlier_key_ = as_later_key_ + tile;
    of_whole_ = as_earlier_key_ + tile;
  }

  // A run's first head writes its part of the gradients of queries and keys, and the others add.
  __device__ void Run(int64_t run, bool is_first) {
    FindRowGradients();
    ThroughStates();
    FindPairGradients();
    if (chunk_.per_channel()) {
      ThroughChannelPairs();
    } else {
      ThroughPairs();
    }
    AddKeyGradients(run, is_first);
    StoreDecayGradients();
  }

 private:
  __device__ static WeighedMatrix AsSquare(float* data) {
    return WeighedMatrix::Of(data, kChunkTokens);
  }
  __device__ WeighedMatrix MinusOfResiduals() const {
    return chunk_.OfWritten().Times(chunk_.Rates(), -1);
  }
  __device__ void FillTile(float* tile, const ProductTerm& term,
                           const ProductTerm& other = {}) const {
    chunk_.Multiply({WeighedMatrix::Of(tile, width_), rows_, width_, {}, {term, other}});
  }
  __device__ int IfDelta(int depth) const { return job_.sizes.delta ? depth : 0; }

  // Of the values, the rates, and the decay of each of the state's rows over the whole chunk.
  __device__ void FindRowGradients() const {
    const WeighedMatrix du = chunk_.OfWritten();
    const WeighedMatrix residuals = chunk_.Residuals();
    for (int i = threadIdx.x / kWarpSize; i < rows_; i += kWarpsInBlock) {
      const int64_t place = chunk_.rate_place + i * chunk_.heads;
      float sum = 0;
      for (int v = Lane(); v < chunk_.value_width; v += kWarpSize) {
        const float gradient = du(i, v);
        sum += gradient * residuals(i, v);
        Store(job_.result, du.Place(i, v), gradient * job_.rates[place]);
      }
      sum = WarpSum(sum);
      if (Lane() == 0) job_.of_rates[place] = sum;
    }
    const WeighedMatrix decayed = chunk_.State().Times(chunk_.WholeDecay());
    const WeighedMatrix of_state = chunk_.OfNextState();
    for (int c = threadIdx.x / kWarpSize; c < width_; c += kWarpsInBlock) {
      float sum = 0;
      for (int v = Lane(); v < chunk_.value_width; v += kWarpSize)
        sum += decayed(c, v) * of_state(c, v);
      sum = WarpSum(sum);
      if (Lane() == 0) of_whole_[c] = sum;
    }
  }

  __device__ void ThroughStates() const {
    const int depth = chunk_.value_width;
    const WeighedMatrix state = chunk_.State().Transposed();
    FillTile(of_reading_, {chunk_.OfResult(), state, depth});
    FillTile(of_erasing_, {MinusOfResiduals(), state, IfDelta(depth)});
    FillTile(of_writing_, {chunk_.Written(), chunk_.OfNextState().Transposed(), depth});
  }

  // A token's pair with itself has no decay, so it is set apart. It would only cancel in the
  // decays' gradient, and drown the rest if they are strong.
  __device__ void FindPairGradients() const {
    const int depth = chunk_.value_width;
    const WeighedMatrix written = chunk_.Written().Transposed();
    chunk_.Multiply(
        {AsSquare(of_query_pairs_), rows_, rows_, {}, {{chunk_.OfResult(), written, depth}}});
    chunk_.Multiply({AsSquare(of_key_pairs_),
                     rows_,
                     rows_,
                     {},
                     {{MinusOfResiduals(), written, IfDelta(depth)}}});
    const int i = threadIdx.x;
    if (i < rows_) {
      of_own_pairs_[i] = of_query_pairs_[i * kChunkTokens + i];
      of_query_pairs_[i * kChunkTokens + i] = of_key_pairs_[i * kChunkTokens + i] = 0;
    }
    __syncthreads();
  }

  __device__ void ThroughPairs() const {
    const WeighedMatrix dp = chunk_.Pairs(of_query_pairs_);
    const WeighedMatrix dm = chunk_.Pairs(of_key_pairs_);
    const WeighedMatrix keys = chunk_.Keys();
    FillTile(as_later_query_, {dp, keys, rows_});
    FillTile(as_later_key_, {dm, keys, IfDelta(rows_)});
    FillTile(as_earlier_key_, {dp.Transposed(), chunk_.Queries(), rows_},
             {dm.Transposed(), keys, IfDelta(rows_)});
  }

  __device__ void ThroughChannelPairs() const {
    const WeighedMatrix queries = chunk_.Queries();
    const WeighedMatrix keys = chunk_.Keys();
    const float* own = chunk_.own_decays();
    for (int at = threadIdx.x; at < rows_ * width_; at += kBlockSize) {
      const int i = at / width_;
      const int c = at % width_;
      float of_query = 0, of_key = 0, of_earlier = 0;
      float weight = 1;
      for (int j = i - 1; j >= 0; --j) {
        weight *= own[(j + 1) * width_ + c];
        const float key = weight * keys(j, c);
        of_query += of_query_pairs_[i * kChunkTokens + j] * key;
        of_key += of_key_pairs_[i * kChunkTokens + j] * key;
      }
      weight = 1;
      for (int j = i + 1; j < rows_; ++j) {
        weight *= own[j * width_ + c];
        of_earlier += weight * (of_query_pairs_[j * kChunkTokens + i] * queries(j, c) +
                                of_key_pairs_[j * kChunkTokens + i] * keys(j, c));
      }
      as_later_query_[at] = of_query;
      as_later_key_[at] = of_key;
      as_earlier_key_[at] = of_earlier;
    }
    __syncthreads();
  }

  // Leaves the gradients of the logarithms of a and of e in `of_reading_` and `of_writing_`.
  __device__ void AddKeyGradients(int64_t run, bool is_first) const {
    const WeighedMatrix queries = chunk_.Queries();
    const WeighedMatrix keys = chunk_.Keys();
    const int64_t part = run * job_.sizes.tokens() * job_.sizes.key_heads * width_;
    float* of_queries = job_.workspace + job_.layout.query_parts + part;
    float* of_keys = job_.workspace + job_.layout.key_parts + part;
    for (int at = threadIdx.x; at < rows_ * width_; at += kBlockSize) {
      const int i = at / width_;
      const int c = at % width_;
      const int of_decay = chunk_.per_channel() ? at : i;
      const float from_start = chunk_.from_start()[of_decay];
      const float query = queries(i, c);
      const float key = keys(i, c);
      const float reading = from_start * of_reading_[at] + as_later_query_[at];
      const float erasing = from_start * of_erasing_[at] + as_later_key_[at];
      const float writing = chunk_.to_end()[of_decay] * of_writing_[at];
      const float earlier = as_earlier_key_[at];
      const int64_t place = keys.Place(i, c);
      const float dq = reading + of_own_pairs_[i] * key + (is_first ? 0.0F : of_queries[place]);
      const float dk = erasing + writing + earlier + of_own_pairs_[i] * query +
                       (is_first ? 0.0F : of_keys[place]);
      of_queries[place] = dq;
      of_keys[place] = dk;
      of_reading_[at] = query * reading + key * (erasing - earlier);
      of_writing_[at] = key * writing;
    }
    __syncthreads();
  }

  // A token's decay is a factor of a from that token on, and of e before it.
  // No barrier may lie in the scope of a restricted pointer, whose loads could move across it.
  __device__ void SumDecayGradients(int c, float* __restrict__ sums) const {
    float later = 0;
    for (int i = rows_ - 1; i >= 0; --i)
      sums[i * width_ + c] = later += of_reading_[i * width_ + c];
    float earlier = of_whole_[c];
    for (int i = 0; i < rows_; ++i) {
      sums[i * width_ + c] += earlier;
      earlier += of_writing_[i * width_ + c];
    }
  }

  __device__ void StoreDecayGradients() const {
    float* sums = of_erasing_;
    for (int c = threadIdx.x; c < width_; c += kBlockSize) SumDecayGradients(c, sums);
    __syncthreads();
    const float* own = chunk_.own_decays();
    for (int i = threadIdx.x / kWarpSize; i < rows_; i += kWarpsInBlock) {
      float* to = job_.of_log_decays + (chunk_.rate_place + i * chunk_.heads) * chunk_.decays;
      float total = 0;
      for (int c = Lane(); c < width_; c += kWarpSize) {
        total += sums[i * width_ + c];
        if (chunk_.per_channel()) to[c] = own[i * width_ + c] == 0 ? 0.0F : sums[i * width_ + c];
      }
      if (chunk_.per_channel()) continue;
      total = WarpSum(total);
      if (Lane() == 0) *to = own[i] == 0 ? 0.0F : total;
    }
    __syncthreads();
  }

  const HeadChunk& chunk_;
  const LinearAttentionJob& job_;
  const int rows_;
  const int width_;  // Of the keys.
  float* of_query_pairs_;
  float* of_key_pairs_;
  float* of_own_pairs_;
  // Shaped as the keys: the gradients of a Q, a K and e K, and those that come through the pairs.
  float* of_reading_;
  float* of_erasing_;
  float* of_writing_;
  float* as_later_query_;
  float* as_later_key_;
  float* as_earlier_key_;
  float* of_whole_;
};

// An item is a worker. A task is one chunk of one run of heads.
struct FindChunkGradients {
  LinearAttentionJob job;

  __device__ void operator()(int64_t worker) const {
    const LinearAttentionGpuLayout& layout = job.layout;
    const int64_t tasks = job.sizes.batch * job.sizes.key_heads * layout.runs * layout.chunks;
    for (int64_t task = worker; task < tasks; task += layout.workers) {
      const int64_t run = task / layout.chunks % layout.runs;
      const int64_t group_start = task / layout.chunks / layout.runs * job.sizes.group;
      const int64_t first = run * layout.run;
      for (int64_t h = first; h < first + layout.run && h < job.sizes.group; ++h) {
        const HeadChunk chunk(job, (group_start + h) * layout.chunks + task % layout.chunks);
        ChunkGradients(chunk, job.ScratchOf(worker)).Run(run, h == first);
      }
    }
  }
};

}  // namespace

void LaunchChunkGradients(cudaStream_t stream, const LinearAttentionJob& job) {
  BlockForEach(stream, job.layout.workers, FindChunkGradients{job});
}

}  // namespace partita::cuda
