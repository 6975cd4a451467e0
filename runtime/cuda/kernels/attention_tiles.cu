#include <algorithm>
#include <cmath>

#include "ops_info/ops/attention_ties.h"
#include "runtime/cuda/kernels/attention_scores.cuh"
#include "runtime/cuda/kernels/attention_tiles.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/head_tiles.cuh"
#include "runtime/cuda/kernels/quick_exp.cuh"

namespace partita::cuda {
namespace {

struct TileInputs {
  AttentionOperands operands;
  AttentionShape shape;
  uint32_t keep_threshold;
  float keep_scale;
};

// What the gradient knows of a query before it meets the keys. The kernel for dq leaves it in the
// workspace, for the kernel for dk and dv.
struct alignas(16) QueryFacts {
  __device__ float Probability(float score) const {
    return QuickExp2(fmaf(score - log_sum_exp, kLog2OfE, log2_share));
  }

  float log_sum_exp;  // Plus infinity for a query that sees nothing.
  float log2_share;   // What the probabilities lack where the keys tie.
  float mean_slope;   // Of the probabilities' gradients, weighted by the probabilities.
  int first_key;
};

static_assert(sizeof(QueryFacts) == 16, "program/gpu/workspace.cc and StartCopy count on it");

// The bits of a cell say which of 16 adjacent keys dropout keeps for one query.
template <int kQueries, int kKeys>
struct KeptCells {
  uint16_t cells[kKeys / kSquareSide][kQueries];
};

// One query head of one item: its operands, and how its scores are made, masked and dropped.
template <typename T>
class QueryHead {
 public:
  __device__ QueryHead(const TileInputs& in, int item, int head)
      : in_(in), shape_(in.shape), item_(item), head_(head) {
    key_head_ = head / static_cast<int>(shape_.query_heads / shape_.key_heads);
    if (!Drops()) return;
    first_draw_ = GlobalPosition(shape_.dropout, in.operands.key, FirstRow()) * shape_.keys;
    const auto* key = static_cast<const int64_t*>(in.operands.key.data);
    seed_ = key[0];
    step_ = key[1];
  }

  __device__ HeadMatrix<T> LikeQueries(const void* all) const {
    return {all, item_, head_, shape_.queries, shape_.width, shape_.query_pitch};
  }
  __device__ HeadMatrix<T> LikeKeys(const void* all) const {
    return {all, item_, key_head_, shape_.keys, shape_.width, shape_.key_pitch};
  }
  __device__ HeadMatrix<T> LikeValues(const void* all) const {
    return {all, item_, key_head_, shape_.keys, shape_.value_width, shape_.value_pitch};
  }
  __device__ HeadMatrix<T> LikeOut(const void* all) const {
    const int64_t width = shape_.value_width;
    return {all, item_, head_, shape_.queries, width, shape_.query_heads * width};
  }
  __device__ float& LogSumExp(int query) const {
    auto* all = static_cast<float*>(in_.operands.lse.data);
    return all[(item_ * shape_.queries + query) * shape_.query_heads + head_];
  }
  __device__ QueryFacts* Facts() const {
    return static_cast<QueryFacts*>(in_.operands.workspace) + FirstRow();
  }

  __device__ bool Has(int query) const { return query < static_cast<int>(shape_.queries); }
  __device__ bool Drops() const { return in_.operands.key.data != nullptr; }
  __device__ float Sink() const {
    return in_.operands.sinks == nullptr ? -INFINITY : in_.operands.sinks[head_];
  }
  // These two bound the keys that the query sees. The first reads memory, so loops keep its result.
  __device__ int Begin(int query) const {
    return Has(query) ? KeysOfQuery(shape_, in_.operands.document_starts, item_, query).begin : 0;
  }
  // Positions fit an int, and saying so saves the compiler half of the work.
  __device__ int End(int query) const {
    return shape_.mask
        .KeysOf(static_cast<int>(shape_.first_query) + query, static_cast<int>(shape_.keys))
        .end;
  }
  // The first query for which `holds`, which must then hold for all later ones.
  template <typename Condition>
  __device__ int FirstQueryWhere(const Condition& holds) const {
    int low = 0;
    for (int high = shape_.queries; low < high;) {
      const int middle = (low + high) / 2;
      if (holds(middle)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  // Turns dots into scores, of which a masked one is minus infinity. The square's rows are keys if
  // `kByKeys`, and else queries. `begin_of(e)` is the first key that element e's query sees. Unless
  // they are null, `slopes` are multiplied by the derivative of any cap.
  template <bool kByKeys, typename BeginOf>
  __device__ void Score(Square& square, int first_query, int first_key, const BeginOf& begin_of,
                        Square* slopes) const {
    if (shape_.cap == 0) {
#pragma unroll
      for (float& dot : square.at) dot *= shape_.scale;
    } else {
#pragma unroll
      for (int e = 0; e < Square::kHeld; ++e) {
        const CappedScore capped = Capped(shape_, square.at[e]);
        square.at[e] = capped.score;
        if (slopes != nullptr) slopes->at[e] *= capped.slope;
      }
    }
    // A lane's last element has its latest query.
    const bool is_whole = Has(first_query + kSquareSide - 1) &&
                          first_key >= begin_of(Square::kHeld - 1) &&
                          first_key + kSquareSide <= End(first_query);
    if (is_whole && !shape_.has_bias) return;
#pragma unroll
    for (int e = 0; e < Square::kHeld; ++e) {
      const int query = first_query + (kByKeys ? Square::Column(e) : Square::Row(e));
      const int key = first_key + (kByKeys ? Square::Row(e) : Square::Column(e));
      const bool seen = Has(query) && key >= begin_of(e) && key < End(query);
      if (seen && shape_.has_bias) square.at[e] += Bias(query, key);
      if (!seen) square.at[e] = -INFINITY;
    }
  }

  // The block calls it together.
  template <int kQueries, int kKeys>
  __device__ void Draw(KeptCells<kQueries, kKeys>& kept, int first_query, int first_key) const {
    if (!Drops()) return;
#pragma unroll 1
    for (int at = threadIdx.x; at < kQueries * kKeys / kSquareSide; at += kTileThreads) {
      const int query = first_query + at % kQueries;
      const int key = first_key + at / kQueries * kSquareSide;
      if (key >= End(query)) continue;
      kept.cells[at / kQueries][at % kQueries] = CellAt(first_draw_ + query * shape_.keys + key);
    }
  }

  // A warp calls it together.
  __device__ float Log2ShareOfTies(int query, float log_sum_exp) const {
    if (!shape_.has_bias) return 0;
    float ties = 0;
    const int end = LacksCountOfTies(log_sum_exp) ? End(query) : 0;
    for (int key = Begin(query) + Lane() % 4; key < end; key += 4) {
      ties += Ties(Bias(query, key), log_sum_exp);
    }
    return -log2f(fmaxf(RowSum(ties), 1));
  }

 private:
  __device__ int64_t FirstRow() const {
    return (item_ * shape_.query_heads + head_) * shape_.queries;
  }

  __device__ float Bias(int query, int key) const {
    const int64_t* strides = shape_.bias_strides;
    const int64_t at =
        item_ * strides[0] + head_ * strides[1] + query * strides[2] + key * strides[3];
    const In bias = in_.operands.bias;
    if (bias.dtype == DType::kFloat32) return static_cast<const float*>(bias.data)[at];
    return static_cast<float>(static_cast<const T*>(bias.data)[at]);
  }

  // Philox gives four words at a time.
  __device__ uint32_t CellAt(uint64_t position) const {
    const int64_t stream = shape_.dropout.stream;
    const uint64_t draw = position / 4;
    uint32_t bits = KeptOfDraws<4>(seed_, step_, stream, draw, in_.keep_threshold);
    if (position % 4 != 0) {
      bits |= KeptOfDraws<1>(seed_, step_, stream, draw + 4, in_.keep_threshold) << kSquareSide;
    }
    return bits >> position % 4;
  }

  const TileInputs& in_;
  const AttentionShape& shape_;
  int item_;
  int head_;
  int key_head_ = 0;
  uint64_t seed_ = 0;
  uint32_t step_ = 0;
  uint64_t first_draw_ = 0;  // The global position of the head's first score.
};

__device__ inline int FirstRowOfWarp() { return threadIdx.x / kWarpSize * kSquareSide; }

PARTITA_HOST_DEVICE int TilesOf(int rows) { return (rows + kOwnedRows - 1) / kOwnedRows; }

// What the two kernels share whose blocks own queries.
template <typename T, int kWidth>
struct QueryTile {
  using Rows = PassingRows<T, kWidth>;

  struct Stage {
    Rows keys, values;
    KeptCells<kOwnedRows, Rows::kRows> kept;
  };

  // A head's last queries come first, as under a causal mask they have the most to do.
  __device__ QueryTile(const TileInputs& in, uint32_t index, uint32_t tiles, uint32_t heads)
      : in(in),
        head(in, index / tiles / heads, index / tiles % heads),
        first_of_block((tiles - 1 - index % tiles) * kOwnedRows),
        first(first_of_block + FirstRowOfWarp()),
        first_keys{head.Begin(first + Square::RowOfHalf(0)),
                   head.Begin(first + Square::RowOfHalf(1))} {}

  // Bit Square::ColumnStep(e) is for element e of a square, in that half.
  __device__ uint32_t Kept(const Stage& stage, int part, int half) const {
    if (!head.Drops()) return ~0U;
    const int row = FirstRowOfWarp() + Square::RowOfHalf(half);
    return stage.kept.cells[part][row] >> Square::FirstColumn();
  }

  __device__ void Score(Square& square, int first_key, Square* slopes = nullptr) const {
    head.template Score<false>(
        square, first, first_key, [&](int e) { return first_keys[Square::HalfOf(e)]; }, slopes);
  }

  // Calls use(first key, stage) for all the keys that the block's queries see.
  template <typename Use>
  __device__ void ForEachStepOfKeys(const Use& use) const {
    __shared__ Stage stages[2];
    const int begin = head.Begin(first_of_block);
    const auto fetch = [&](int step, Stage& stage) {
      const int first_key = begin + step * Rows::kRows;
      stage.keys.StartFetch(head.LikeKeys(in.operands.k.data), first_key);
      stage.values.StartFetch(head.LikeValues(in.operands.v.data), first_key);
      head.Draw(stage.kept, first_of_block, first_key);
    };
    ForEachStep(Rows::StepsOver(head.End(first_of_block + kOwnedRows - 1) - begin), stages, fetch,
                [&](int step, const Stage& stage) { use(begin + step * Rows::kRows, stage); });
  }

  const TileInputs& in;
  QueryHead<T> head;
  int first_of_block;
  int first;          // The warp's first query.
  int first_keys[2];  // Of the lane's two queries.
};

template <typename T, int kWidth>
struct OutOfTiles {
  using Tile = QueryTile<T, kWidth>;
  static constexpr int kParts = Tile::Rows::kParts;

  TileInputs in;

  __device__ void operator()(int64_t index) const {
    const Tile tile(in, index, TilesOf(in.shape.queries), in.shape.query_heads);
    const QueryHead<T>& head = tile.head;
    const HeldFactor<T, kWidth> queries(head.LikeQueries(in.operands.q.data), tile.first);
    HeldSums<kWidth> out;
    // The running softmax of the lane's two rows. It starts with the sink, of whose weight each of
    // a row's four lanes has a quarter.
    const float sink = head.Sink();
    const float share = sink == -INFINITY ? 0.0F : 0.25F;
    float most[2] = {sink, sink};
    float total[2] = {share, share};
    tile.ForEachStepOfKeys([&](int first_key, const typename Tile::Stage& stage) {
      Square scores[kParts];
      float shift[2] = {most[0], most[1]};
#pragma unroll
      for (int part = 0; part < kParts; ++part) scores[part] = stage.keys.Dots(queries, part);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        tile.Score(scores[part], first_key + part * kSquareSide);
#pragma unroll
        for (int e = 0; e < Square::kHeld; ++e) {
          shift[Square::HalfOf(e)] = fmaxf(shift[Square::HalfOf(e)], scores[part].at[e]);
        }
      }
      float fading[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = AlongRow(shift[half], [](float a, float b) { return fmaxf(a, b); });
        shift[half] = raised == -INFINITY ? 0.0F : raised;
        fading[half] = QuickExp(most[half] - shift[half]);
        total[half] *= fading[half];
        most[half] = raised;
      }
      out.Scale(fading[0], fading[1]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint32_t kept[2] = {tile.Kept(stage, part, 0), tile.Kept(stage, part, 1)};
        Square weights;
#pragma unroll
        for (int e = 0; e < Square::kHeld; ++e) {
          const int half = Square::HalfOf(e);
          const float weight = QuickExp(scores[part].at[e] - shift[half]);
          total[half] += weight;
          weights.at[e] = (kept[half] >> Square::ColumnStep(e) & 1) != 0 ? weight : 0.0F;
        }
        stage.values.AddWeighted(out, weights, part);
      }
    });

    // A query that sees nothing gets zeros, and a log-sum-exp of minus infinity.
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = RowSum(total[half]);
      factors[half] = sum == 0 ? 0.0F : in.keep_scale / sum;
      const int query = tile.first + Square::RowOfHalf(half);
      if (!head.Has(query) || Square::FirstColumn() != 0) continue;
      head.LogSumExp(query) = most[half] + std::log(sum);
    }
    out.Scale(factors[0], factors[1]);
    out.Store(head.LikeOut(in.operands.out.data), tile.first);
  }
};

template <typename T, int kWidth>
struct QuerySlopesOfTiles {
  using Tile = QueryTile<T, kWidth>;

  TileInputs in;

  __device__ void operator()(int64_t index) const {
    const Tile tile(in, index, TilesOf(in.shape.queries), in.shape.query_heads);
    const QueryHead<T>& head = tile.head;
    const HeldFactor<T, kWidth> queries(head.LikeQueries(in.operands.q.data), tile.first);
    const HeldFactor<T, kWidth> dout(head.LikeOut(in.operands.dout.data), tile.first);
    QueryFacts facts[2];
    FindFacts(tile, dout, facts);
    HeldSums<kWidth> dq;
    tile.ForEachStepOfKeys([&](int first_key, const typename Tile::Stage& stage) {
#pragma unroll 2
      for (int part = 0; part < Tile::Rows::kParts; ++part) {
        Square scores = stage.keys.Dots(queries, part);
        Square slopes = stage.values.Dots(dout, part);
        const uint32_t kept[2] = {tile.Kept(stage, part, 0), tile.Kept(stage, part, 1)};
#pragma unroll
        for (int e = 0; e < Square::kHeld; ++e) {
          const QueryFacts& fact = facts[Square::HalfOf(e)];
          const bool keeps = (kept[Square::HalfOf(e)] >> Square::ColumnStep(e) & 1) != 0;
          slopes.at[e] = fmaf(keeps ? slopes.at[e] : 0.0F, in.keep_scale, -fact.mean_slope);
        }
        tile.Score(scores, first_key + part * kSquareSide, &slopes);
#pragma unroll
        for (int e = 0; e < Square::kHeld; ++e) {
          slopes.at[e] *= facts[Square::HalfOf(e)].Probability(scores.at[e]);
        }
        stage.keys.AddWeighted(dq, slopes, part);
      }
    });
    dq.Scale(in.shape.scale, in.shape.scale);
    dq.Store(head.LikeQueries(in.operands.dq.data), tile.first);
  }

  __device__ void FindFacts(const Tile& tile, const HeldFactor<T, kWidth>& dout,
                            QueryFacts (&facts)[2]) const {
    const QueryHead<T>& head = tile.head;
    const HeldFactor<T, kWidth> out(head.LikeOut(in.operands.out.data), tile.first);
    float dots[2] = {};
#pragma unroll
    for (int s = 0; s < out.kSquares; ++s) {
#pragma unroll
      for (int e = 0; e < Square::kHeld; ++e) {
        dots[Square::HalfOf(e)] += out.squares[s][e] * dout.squares[s][e];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = tile.first + Square::RowOfHalf(half);
      const float log_sum_exp = head.Has(query) ? head.LogSumExp(query) : -INFINITY;
      facts[half] = {log_sum_exp == -INFINITY ? INFINITY : log_sum_exp,
                     head.Log2ShareOfTies(query, log_sum_exp), RowSum(dots[half]),
                     tile.first_keys[half]};
      if (head.Has(query) && Square::FirstColumn() == 0) head.Facts()[query] = facts[half];
    }
  }
};

// A block owns keys, and meets the queries of each head in their group.
template <typename T, int kWidth>
struct KeySlopesOfTiles {
  using Rows = PassingRows<T, kWidth>;

  struct Stage {
    Rows queries, dout;
    QueryFacts facts[Rows::kRows];
    KeptCells<Rows::kRows, kOwnedRows> kept;
  };

  TileInputs in;

  __device__ void operator()(int64_t index) const {
    const AttentionShape& shape = in.shape;
    const uint32_t at = index, tiles = TilesOf(shape.keys), key_heads = shape.key_heads;
    const int group = static_cast<uint32_t>(shape.query_heads) / key_heads;
    const int item = at / tiles / key_heads;
    const int first_head = at / tiles % key_heads * group;
    const int first_of_block = at % tiles * kOwnedRows;
    const int first = first_of_block + FirstRowOfWarp();
    const QueryHead<T> any(in, item, first_head);
    // Only these queries see any of the block's keys.
    const int begin = any.FirstQueryWhere([&](int q) { return any.End(q) > first_of_block; });
    const int end =
        any.FirstQueryWhere([&](int q) { return any.Begin(q) >= first_of_block + kOwnedRows; });

    const HeldFactor<T, kWidth> keys(any.LikeKeys(in.operands.k.data), first);
    const HeldFactor<T, kWidth> values(any.LikeValues(in.operands.v.data), first);
    HeldSums<kWidth> dk, dv;
    __shared__ Stage stages[2];
    for (int member = 0; member < group; ++member) {
      const QueryHead<T> head(in, item, first_head + member);
      const auto fetch = [&](int step, Stage& stage) {
        const int first_query = begin + step * Rows::kRows;
        stage.queries.StartFetch(head.LikeQueries(in.operands.q.data), first_query);
        stage.dout.StartFetch(head.LikeOut(in.operands.dout.data), first_query);
        if (const int row = threadIdx.x; row < Rows::kRows) {
          const bool wanted = head.Has(first_query + row);
          StartCopy(&stage.facts[row], head.Facts() + (wanted ? first_query + row : 0), wanted);
        }
        head.Draw(stage.kept, first_query, first_of_block);
      };
      ForEachStep(Rows::StepsOver(end - begin), stages, fetch, [&](int step, const Stage& stage) {
#pragma unroll 1
        for (int part = 0; part < Rows::kParts; ++part) {
          Square weights = stage.queries.Dots(keys, part);
          Square slopes = stage.dout.Dots(values, part);
          const int first_query = begin + step * Rows::kRows + part * kSquareSide;
          Differentiate(head, stage, part, first_query, first, weights, slopes);
          stage.dout.AddWeighted(dv, weights, part);
          stage.queries.AddWeighted(dk, slopes, part);
        }
      });
    }
    dk.Scale(shape.scale, shape.scale);
    dk.Store(any.LikeKeys(in.operands.dk.data), first);
    dv.Scale(in.keep_scale, in.keep_scale);
    dv.Store(any.LikeValues(in.operands.dv.data), first);
  }

  // The dots become the kept probabilities. The slopes, which were theirs, become the scaled dots'.
  __device__ void Differentiate(const QueryHead<T>& head, const Stage& stage, int part,
                                int first_query, int first_key, Square& dots,
                                Square& slopes) const {
    const int first_row = part * kSquareSide;
    const QueryFacts* facts = stage.facts + first_row;
    bool keeps[Square::kHeld];
#pragma unroll
    for (int e = 0; e < Square::kHeld; ++e) {
      const int row = first_row + Square::Column(e);
      keeps[e] = !head.Drops() ||
                 (stage.kept.cells[threadIdx.x / kWarpSize][row] & 1U << Square::Row(e)) != 0;
      slopes.at[e] =
          fmaf(keeps[e] ? slopes.at[e] : 0.0F, in.keep_scale, -facts[Square::Column(e)].mean_slope);
    }
    head.template Score<true>(
        dots, first_query, first_key, [&](int e) { return facts[Square::Column(e)].first_key; },
        &slopes);
#pragma unroll
    for (int e = 0; e < Square::kHeld; ++e) {
      const float probability = facts[Square::Column(e)].Probability(dots.at[e]);
      dots.at[e] = keeps[e] ? probability : 0.0F;
      slopes.at[e] *= probability;
    }
  }
};

template <int kResident, typename Body>
__global__ void __launch_bounds__(kTileThreads, kResident)
    RunTiles(int64_t count, const __grid_constant__ Body body) {
  for (int64_t tile = blockIdx.x; tile < count; tile += gridDim.x) body(tile);
}

// `kResident` blocks of narrow heads share a multiprocessor. Wide ones need the registers of two.
template <template <typename, int> class Body, int kResident>
void LaunchTiles(const AttentionOperands& operands, const AttentionShape& shape, int64_t count) {
  constexpr int kNarrow = 64;
  const TileInputs in = {operands, shape, KeepThreshold(shape.dropout.rate),
                         static_cast<float>(1 / (1 - shape.dropout.rate))};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::max<int64_t>(count, 1));
  config.blockDim = dim3(kTileThreads);
  config.stream = operands.stream;
  const auto launch = [&]<typename T>(T) {
    using Narrow = Body<T, kNarrow>;
    using Wide = Body<T, 2 * kNarrow>;
    return std::max(shape.width, shape.value_width) <= kNarrow
               ? cudaLaunchKernelEx(&config, RunTiles<kResident, Narrow>, count, Narrow{in})
               : cudaLaunchKernelEx(&config, RunTiles<2, Wide>, count, Wide{in});
  };
  Check(operands.q.dtype == DType::kFloat16 ? launch(__half()) : launch(__nv_bfloat16()),
        "starting attention");
}

int64_t QueryTilesOf(const AttentionShape& shape) {
  return shape.batch * shape.query_heads * TilesOf(shape.queries);
}

}  // namespace

void LaunchAttentionInTiles(const AttentionOperands& operands, const AttentionShape& shape) {
  LaunchTiles<OutOfTiles, 3>(operands, shape, QueryTilesOf(shape));
}

void LaunchAttentionGradInTiles(const AttentionOperands& operands, const AttentionShape& shape) {
  LaunchTiles<QuerySlopesOfTiles, 3>(operands, shape, QueryTilesOf(shape));
  LaunchTiles<KeySlopesOfTiles, 3>(operands, shape,
                                   shape.batch * shape.key_heads * TilesOf(shape.keys));
}

}  // namespace partita::cuda
