#include <cmath>

#include "ops_info/ops/attention_ties.h"
#include "runtime/cuda/kernels/attention_rows.h"
#include "runtime/cuda/kernels/attention_scores.cuh"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/full_packs.cuh"
#include "runtime/cuda/kernels/quick_exp.cuh"
#include "runtime/cuda/kernels/reduce.cuh"
#include "runtime/cuda/kernels/teams.cuh"

namespace partita::cuda {
namespace {

// A thread takes so many adjacent keys: 16 bytes of scores, and one draw of Philox.
constexpr int kKeysAtOnce = 4;
// A warp takes up to so many keys. The rows under way then still fit the caches for a second pass.
constexpr int kKeysOfAWarp = 2048;

using KeyValues = float[kKeysAtOnce];

struct RowInputs {
  AttentionShape shape;
  ScoreBlock block;
  In bias, key;
  const int64_t* document_starts;
  uint32_t keep_threshold;
  float keep_scale;
};

RowInputs InputsOf(const AttentionOperands& operands, const AttentionShape& shape,
                   const ScoreBlock& block) {
  return {shape,
          block,
          operands.bias,
          operands.key,
          operands.document_starts,
          KeepThreshold(shape.dropout.rate),
          static_cast<float>(1 / (1 - shape.dropout.rate))};
}

// One query of one head, as both passes see it. A `pack` counts the block's keys in fours.
class ScoreRow {
 public:
  __device__ ScoreRow(const RowInputs& in, uint32_t row)
      : in_(in), first_pack_(int64_t{row} * (in.block.keys / kKeysAtOnce)) {
    const AttentionShape& shape = in.shape;
    const ScoreBlock& block = in.block;
    const uint32_t head_rows = block.queries * block.group;
    const uint32_t round_heads = block.round.heads;
    const uint32_t matrix = row / head_rows;
    const uint32_t within = row % head_rows;
    const int64_t item = block.round.first_item + matrix / round_heads;
    const int64_t head =
        (block.round.first_head + matrix % round_heads) * block.group + within % block.group;
    const int64_t query = block.first_query + within / block.group;
    offset_ = (item * shape.queries + query) * shape.query_heads + head;
    const KeyRange seen = KeysOfQuery(shape, in.document_starts, item, query);
    begin_ = seen.begin;
    end_ = seen.end;
    const int64_t* strides = shape.bias_strides;
    bias_offset_ = item * strides[0] + head * strides[1] + query * strides[2];
    if (in.key.data == nullptr) return;
    const int64_t local_row = (item * shape.query_heads + head) * shape.queries + query;
    first_draw_ = GlobalPosition(shape.dropout, in.key, local_row) * shape.keys + block.first_key;
  }

  // In an array [batch, queries, query heads].
  __device__ int64_t offset() const { return offset_; }
  // In the block's arrays, counted in packs.
  __device__ int64_t Position(int pack) const { return first_pack_ + pack; }

  // The one place where a score is made and masked. A masked one is minus infinity. Under a cap,
  // `cap_slopes` gets its derivatives, unless it is null.
  __device__ void Scores(int pack, KeyValues& scores, float* cap_slopes = nullptr) const {
    LoadFloatsAs<float>(in_.block.dots, Position(pack), scores);
#pragma unroll
    for (int e = 0; e < kKeysAtOnce; ++e) {
      const int key = in_.block.first_key + pack * kKeysAtOnce + e;
      const bool seen = key >= begin_ && key < end_;
      float bias = 0;
      if (in_.shape.has_bias && seen) bias = BiasAt(bias_offset_ + key * in_.shape.bias_strides[3]);
      float scale = in_.shape.scale;
      if (in_.shape.cap != 0) {
        const CappedScore capped = Capped(in_.shape, scores[e]);
        if (cap_slopes != nullptr) cap_slopes[e] = capped.slope;
        scores[e] = capped.score;
        scale = 1;
      }
      // Fused by name, so that every pass rounds alike.
      scores[e] = seen ? fmaf(scores[e], scale, bias) : -INFINITY;
    }
  }

  // Bit e says whether dropout keeps the pack's key e. Masked packs are spared the draw.
  __device__ unsigned Kept(int pack, const KeyValues& scores) const {
    bool masked = true;
#pragma unroll
    for (const float score : scores) masked = masked && score == -INFINITY;
    if (in_.key.data == nullptr || masked) return ~0U;
    const uint64_t draw = first_draw_ / kKeysAtOnce + pack;
    const int skipped = first_draw_ % kKeysAtOnce;
    const auto* key = static_cast<const int64_t*>(in_.key.data);
    const int64_t stream = in_.shape.dropout.stream;
    unsigned bits = KeptOfDraws<1>(key[0], key[1], stream, draw, in_.keep_threshold);
    if (skipped != 0) {
      bits |= KeptOfDraws<1>(key[0], key[1], stream, draw + 1, in_.keep_threshold) << kKeysAtOnce;
    }
    return bits >> skipped;
  }

  // What the probabilities lack where the keys tie. A warp calls it together.
  __device__ float ShareOfTies(float log_sum_exp) const {
    if (!in_.shape.has_bias || !LacksCountOfTies(log_sum_exp)) return 1;
    float ties = 0;
    for (int key = begin_ + Lane(); key < end_; key += kWarpSize)
      ties += Ties(BiasAt(bias_offset_ + key * in_.shape.bias_strides[3]), log_sum_exp) ? 1 : 0;
    return 1 / fmaxf(WarpSum(ties), 1);
  }

 private:
  __device__ float BiasAt(int64_t offset) const {
    float value[1];
    LoadFloats(in_.bias, offset, value);
    const bool raised = in_.shape.raises_bias && value[0] != -INFINITY && value[0] < kLowestDnnBias;
    return raised ? kLowestDnnBias : value[0];
  }

  const RowInputs& in_;
  int64_t first_pack_;
  int64_t offset_ = 0;
  int64_t bias_offset_ = 0;
  uint64_t first_draw_ = 0;  // The global index of the first score.
  int begin_ = 0;            // Of the keys that it sees.
  int end_ = 0;
};

// A team reads a row for its largest score, and at once again, from the cache, for its weights.
template <int kTeamSize>
struct WeightsOfRows {
  RowInputs in;
  const float* sinks;
  float* lse;
  float* row_factors;
  int64_t head_rows;

  __device__ void operator()(int64_t index) const {
    const ScoreBlock& block = in.block;
    const ScoreRow row(in, index);
    const int member = threadIdx.x % kTeamSize;
    const int packs = block.keys / kKeysAtOnce;
    KeyValues scores;
    const float sink = sinks == nullptr ? -INFINITY : sinks[row.offset() % in.shape.query_heads];
    float most[1] = {sink};
#pragma unroll 2
    for (int pack = member; pack < packs; pack += kTeamSize) {
      row.Scores(pack, scores);
#pragma unroll
      for (const float score : scores) most[0] = fmaxf(most[0], score);
    }
    TeamReduce(most, kTeamSize, [](float a, float b) { return fmaxf(a, b); });
    const float shift = most[0] == -INFINITY ? 0.0F : most[0];
    float total[1] = {};
    for (int pack = member; pack < packs; pack += kTeamSize) {
      row.Scores(pack, scores);
      const unsigned kept = row.Kept(pack, scores);
      KeyValues weights;
#pragma unroll
      for (int e = 0; e < kKeysAtOnce; ++e) {
        const float weight = QuickExp(scores[e] - shift);
        total[0] += weight;
        weights[e] = (kept >> e & 1) != 0 ? weight : 0.0F;
      }
      StoreFloats(block.weights, row.Position(pack), weights);
    }
    TeamSums(total, kTeamSize);
    if (member != 0) return;
    total[0] += QuickExp(sink - shift);
    // A query that sees nothing gets zeros, and a log-sum-exp of minus infinity.
    lse[row.offset()] = shift + std::log(total[0]);
    const uint32_t block_rows = block.queries * block.group;
    const uint32_t at = index;
    row_factors[at / block_rows * head_rows + block.first_query * block.group + at % block_rows] =
        total[0] == 0 ? 0.0F : in.keep_scale / total[0];
  }
};

// With the log-sum-exp known, a warp takes one stretch of a row in one pass.
struct SlopesOfRows {
  RowInputs in;
  const float* lse;
  In out, dout;
  bool keeps_wide_slopes;
  uint32_t stretches;

  // The mean of the probabilities' gradients, weighted by the probabilities.
  __device__ float MeanSlope(const ScoreRow& row) const {
    const int64_t width = in.shape.value_width;
    float dot = 0;
    for (int64_t i = row.offset() * width + Lane(); i < (row.offset() + 1) * width;
         i += kWarpSize) {
      float a[1], b[1];
      LoadFloats(out, i, a);
      LoadFloats(dout, i, b);
      dot += a[0] * b[0];
    }
    return WarpSum(dot);
  }

  __device__ void operator()(int64_t index) const {
    constexpr int kPacks = kKeysOfAWarp / kKeysAtOnce;
    const ScoreBlock& block = in.block;
    const uint32_t at = index;
    const ScoreRow row(in, at / stretches);
    const int first = at % stretches * kPacks;
    const int end = scalar::Min(first + kPacks, block.keys / kKeysAtOnce);
    const float mean = MeanSlope(row);
    const float shift = lse[row.offset()];
    const float share = row.ShareOfTies(shift);
    for (int pack = first + Lane(); pack < end; pack += kWarpSize) {
      KeyValues scores, slopes, weights;
      LoadFloatsAs<float>(block.weight_slopes, row.Position(pack), slopes);
      KeyValues cap_slopes = {1, 1, 1, 1};
      row.Scores(pack, scores, cap_slopes);
      const unsigned kept = row.Kept(pack, scores);
#pragma unroll
      for (int e = 0; e < kKeysAtOnce; ++e) {
        const bool masked = scores[e] == -INFINITY || shift == -INFINITY;
        const float probability = masked ? 0.0F : share * QuickExp(scores[e] - shift);
        weights[e] = (kept >> e & 1) != 0 ? probability * in.keep_scale : 0.0F;
        slopes[e] = masked ? 0.0F : weights[e] * slopes[e] - probability * mean;
      }
      StoreFloats(block.weights, row.Position(pack), weights);
      if (keeps_wide_slopes) StoreFloatsAs<float>(block.weight_slopes, row.Position(pack), slopes);
#pragma unroll
      for (int e = 0; e < kKeysAtOnce; ++e) slopes[e] *= cap_slopes[e];
      StoreFloats(block.score_slopes, row.Position(pack), slopes);
    }
  }
};

template <int kTeamSize>
void WeightsByTeams(const AttentionOperands& operands, const RowInputs& in, float* row_factors,
                    int64_t head_rows) {
  auto* lse = static_cast<float*>(operands.lse.data);
  LaunchTeams<kTeamSize>(operands.stream, in.block.rows(),
                         WeightsOfRows<kTeamSize>{in, operands.sinks, lse, row_factors, head_rows});
}

}  // namespace

void LaunchAttentionWeights(const AttentionOperands& operands, const AttentionShape& shape,
                            const ScoreBlock& block, float* row_factors, int64_t head_rows) {
  const auto launch =
      block.keys <= kKeysOfAWarp ? WeightsByTeams<kWarpSize> : WeightsByTeams<kBlockSize>;
  launch(operands, InputsOf(operands, shape, block), row_factors, head_rows);
}

void LaunchAttentionSlopes(const AttentionOperands& operands, const AttentionShape& shape,
                           const ScoreBlock& block) {
  const uint32_t stretches = (block.keys + kKeysOfAWarp - 1) / kKeysOfAWarp;
  const SlopesOfRows rows = {.in = InputsOf(operands, shape, block),
                             .lse = static_cast<const float*>(operands.lse.data),
                             .out = {operands.out.data, operands.out.dtype},
                             .dout = operands.dout,
                             .keeps_wide_slopes = operands.dbias.data != nullptr &&
                                                  block.score_slopes.data != block.weight_slopes,
                             .stretches = stretches};
  // Left to itself, ptxas fits more blocks on Ampere by spilling registers.
  LaunchTeams<kWarpSize, /*kResident=*/4>(operands.stream, block.rows() * stretches, rows);
}

void LaunchAddBiasShare(cudaStream_t stream, const BiasShare& share, const float* slopes,
                        float* sums, void* workspace) {
  const AxesReduction terms = share.terms;
  const Indexer targets = share.targets;
  const Indexer key_of = share.key_of;
  const int64_t keys = share.keys;
  const auto term = [=] __device__(int64_t result, int64_t t) {
    return slopes[terms.kept(result) + terms.reduced(t)];
  };
  const auto add = [=] __device__(int64_t result, float sum) {
    if (key_of(result) < keys) sums[targets(result)] += sum;
  };
  ReduceAndTake<float>(stream, terms.grid, Reduction::kSum, term, add, workspace);
}

}  // namespace partita::cuda
