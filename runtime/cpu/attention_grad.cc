#include <algorithm>
#include <span>

#include "graph/arithmetic.h"
#include "ops_info/fused/parts.h"
#include "ops_info/ops/attention_ties.h"
#include "runtime/cpu/attention_problem.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/fold.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

enum Input : uint8_t { kQ, kK, kV, kOut, kLogSums, kDOut };
enum Output : uint8_t { kDQ, kDK, kDV, kDBias };

constexpr int64_t kBlockQueries = 8 * kBandQueries;

void Clear(simd::Tile tile, int64_t rows) { std::fill(tile.data, tile.Row(rows), 0.0F); }

// Recomputes the scores a tile at a time. Every gradient has one task that adds up all of it, in
// one order, so there are no atomics and the thread count changes no bit.
//
// With enough key heads to go round, a task takes a key head and makes dq, dk and dv together.
// Otherwise dk and dv go by tiles of keys and dq by blocks of queries, and scores are made twice.
class AttentionGradKernel final : public Kernel {
 public:
  AttentionGradKernel(const Call& call, bool packed, int threads)
      : p_(call, packed),
        key_heads_(p_.batch * p_.k.heads),
        tiles_(CeilDiv(p_.k.length, kTileKeys)),
        blocks_(CeilDiv(p_.q.length, kBlockQueries)),
        band_(std::min(kBandQueries, p_.q.length)),
        by_heads_(3 * key_heads_ >= 2 * threads),
        bias_tasks_(BiasTasks(call)),
        key_pass_(Share(threads, by_heads_ ? key_heads_ : key_heads_ * tiles_)),
        query_pass_(Share(threads, by_heads_ ? 0 : p_.batch * p_.q.heads * blocks_)),
        bias_pass_(Share(threads, NumElements(bias_tasks_))),
        queries_(layout_, band_, p_.q.width),
        douts_(layout_, band_, p_.v.width),
        keys_(layout_, p_.tile_keys, p_.k.width),
        transposed_keys_(layout_, p_.k.width, p_.tile_keys),
        transposed_values_(layout_, p_.v.width, p_.tile_keys),
        weights_(layout_, band_, p_.tile_keys),
        dscores_(layout_, band_, p_.tile_keys),
        kept_(layout_, p_.dropout > 0 ? band_ : 0, p_.tile_keys),
        cap_slopes_(layout_, p_.cap != 0 ? band_ : 0, p_.tile_keys),
        dq_(layout_, by_heads_ ? p_.group * p_.q.length : std::min(kBlockQueries, p_.q.length),
            p_.q.width),
        dk_(layout_, p_.tile_keys, p_.k.width),
        dv_(layout_, p_.tile_keys, p_.v.width),
        dbias_(layout_, bias_pass_.workers() > 0 ? std::min(kBlockQueries, p_.q.length) : 0,
               p_.tile_keys) {}

  int64_t WorkspaceBytes() const override {
    return std::max({key_pass_.workers(), query_pass_.workers(), bias_pass_.workers()}) *
           layout_.bytes();
  }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    const auto run = [&](const Parallel& pass, auto method) {
      p_.Share(pass, [&](int64_t task, int worker) {
        (this->*method)(
            {inputs, outputs, layout_.OfWorker(workspace, worker), &pass == &bias_pass_}, task);
      });
    };
    run(key_pass_, by_heads_ ? &AttentionGradKernel::HeadTask : &AttentionGradKernel::KeyTask);
    run(query_pass_, &AttentionGradKernel::QueryTask);
    run(bias_pass_, &AttentionGradKernel::BiasTask);
  }

 private:
  struct Job {
    Inputs inputs;
    Outputs outputs;
    void* mine;
    bool for_bias;  // It wants the gradient of the scores after their cap.
  };

  // Where the scores at hand lie, among a stretch of queries and the packed keys.
  struct Patch {
    int64_t row, rows;
    int64_t column, columns;
  };

  // Along each dimension of the bias: one task for all that a broadcast element serves.
  Shape BiasTasks(const Call& call) const {
    if (call.outputs.size() <= kDBias) return {0};
    const Shape& bias = call.outputs[kDBias].shape;
    return {bias[0], bias[1], CeilDiv(bias[2], kBlockQueries), CeilDiv(bias[3], kTileKeys)};
  }

  Parallel Share(int threads, int64_t tasks) const {
    const int64_t scores = p_.batch * p_.q.heads * p_.q.length * p_.k.length;
    return {threads, tasks,
            scores / std::max<int64_t>(tasks, 1) * (4 + (p_.q.width + p_.v.width) / 4)};
  }

  void PackKeys(const Job& job, const Stretch& keys) const {
    p_.Pack(job.inputs[kK], p_.k, keys, keys_.In(job.mine));
    p_.PackTransposed(job.inputs[kK], p_.k, keys, transposed_keys_.In(job.mine));
    p_.PackTransposed(job.inputs[kV], p_.v, keys, transposed_values_.In(job.mine));
  }

  // For each band of `queries` that sees any of the packed `keys`: fills weights_ and dscores_,
  // and calls `use(patch)`.
  template <typename Use>
  void ForBands(const Job& job, const Stretch& queries, const Stretch& keys, const Use& use) const {
    for (int64_t row = 0; row < queries.size; row += kBandQueries) {
      const Stretch band{queries.batch, queries.head, queries.first + row,
                         std::min(kBandQueries, queries.size - row)};
      const Stretch seen = p_.SeenPart(job.inputs, band, keys);
      if (seen.size == 0) continue;
      const Patch patch{row, band.size, seen.first - keys.first, seen.size};
      Recompute(job, band, seen, patch.column);
      use(patch);
    }
  }

  int64_t CountTies(const Job& job, const Stretch& band, int64_t row, int64_t key_head,
                    float log_sum) const {
    int64_t ties = 0;
    const KeyRange seen = p_.KeysOf(job.inputs, band, row);
    for (int64_t first = seen.begin; first < seen.end; first += kTileKeys) {
      const Stretch keys = p_.KeysAt(band.batch, key_head, first);
      const int64_t visible = std::min(keys.size, seen.end - first);
      float bias[kTileKeys] = {};
      p_.AddBias(job.inputs, band, row, keys, bias, visible);
      ties += std::count_if(bias, bias + visible, [&](float one) { return Ties(one, log_sum); });
    }
    return std::max<int64_t>(ties, 1);
  }

  // `keys` are the packed ones from `column` on.
  void Recompute(const Job& job, const Stretch& band, const Stretch& keys, int64_t column) const {
    const simd::Tile douts = douts_.In(job.mine);
    const simd::Tile weights = weights_.In(job.mine);
    const simd::Tile dscores = dscores_.In(job.mine);
    p_.Pack(job.inputs[kQ], p_.q, band, queries_.In(job.mine), p_.scale);
    p_.Pack(job.inputs[kDOut], p_.out, band, douts);
    const float* stored_sums =
        static_cast<const float*>(job.inputs[kLogSums]) + p_.log_sums.OffsetOf(band);
    float log_sums[kBandQueries];
    for (int64_t row = 0; row < band.size; ++row) {
      log_sums[row] = stored_sums[row * p_.log_sums.stride()];
      if (!p_.has_bias || !LacksCountOfTies(log_sums[row])) continue;
      // Every gradient is linear in this row, so it can carry the probabilities' missing factor.
      const float ties = CountTies(job, band, row, keys.head, log_sums[row]);
      for (float& dout : std::span(douts.Row(row), p_.out.width)) dout /= ties;
    }
    float output_dots[kBandQueries];
    simd::DotRows(douts, simd::ConstFloats{job.inputs[kOut], p_.dtype} + p_.out.OffsetOf(band),
                  p_.out.stride(), band.size, p_.out.width, output_dots);
    simd::Multiply({queries_.In(job.mine), transposed_keys_.In(job.mine).From(0, column), weights,
                    band.size, keys.size, p_.q.width});
    simd::Multiply({douts, transposed_values_.In(job.mine).From(0, column), dscores, band.size,
                    keys.size, p_.v.width});

    const simd::Tile cap_slopes =
        p_.cap != 0 && !job.for_bias ? cap_slopes_.In(job.mine) : simd::Tile();
    const simd::Scores scores = p_.ScoresOf(job.inputs, weights, band, keys, cap_slopes);
    const simd::Tile kept = p_.dropout > 0 ? kept_.In(job.mine) : simd::Tile();
    for (int64_t row = 0; p_.dropout > 0 && row < band.size; ++row) {
      p_.Drop(job.inputs, band, row, keys, nullptr, kept.Row(row),
              RoundUp(scores.Visible(row), simd::kMaxLanes));
    }
    simd::BackpropagateScores(scores, dscores, kept, cap_slopes, log_sums, output_dots);
  }

  // `dq` lacks the scale until it is unpacked; dk has it from the packed queries. The patch's
  // queries start at its row `first_row`.
  void AddQueryGradient(const Job& job, int64_t first_row, const Patch& patch) const {
    const simd::Tile dq = dq_.In(job.mine).From(first_row + patch.row);
    simd::Multiply({.a = dscores_.In(job.mine),
                    .b = keys_.In(job.mine).From(patch.column),
                    .c = dq,
                    .m = patch.rows,
                    .n = p_.q.width,
                    .k = patch.columns,
                    .addend = dq});
  }

  // Adds the transpose of `scores` times `rows` to the sums of the patch's keys.
  static void AddKeyGradient(simd::Tile scores, simd::Tile rows, simd::Tile sums, int64_t width,
                             const Patch& patch) {
    simd::Multiply({.a = scores,
                    .b = rows,
                    .c = sums.From(patch.column),
                    .m = patch.columns,
                    .n = width,
                    .k = patch.rows,
                    .transpose_a = true,
                    .addend = sums.From(patch.column)});
  }

  // Writes dk and dv for one tile, and if `with_queries` adds its part to the group's dq.
  void FinishKeys(const Job& job, const Stretch& keys, bool with_queries) const {
    const simd::Tile dk = dk_.In(job.mine);
    const simd::Tile dv = dv_.In(job.mine);
    if (p_.SeenPart(job.inputs, {keys.batch, 0, 0, p_.q.length}, keys).size > 0)
      PackKeys(job, keys);
    Clear(dk, keys.size);
    Clear(dv, keys.size);
    for (int64_t member = 0; member < p_.group; ++member) {
      const Stretch queries{keys.batch, keys.head * p_.group + member, 0, p_.q.length};
      ForBands(job, queries, keys, [&](const Patch& patch) {
        AddKeyGradient(weights_.In(job.mine), douts_.In(job.mine), dv, p_.v.width, patch);
        AddKeyGradient(dscores_.In(job.mine), queries_.In(job.mine), dk, p_.k.width, patch);
        if (with_queries) AddQueryGradient(job, member * p_.q.length, patch);
      });
    }
    p_.Unpack(dk, job.outputs[kDK], p_.k, keys);
    p_.Unpack(dv, job.outputs[kDV], p_.v, keys);
  }

  void HeadTask(const Job& job, int64_t task) const {
    const int64_t batch = task / p_.k.heads;
    const int64_t head = task % p_.k.heads;
    const simd::Tile dq = dq_.In(job.mine);
    Clear(dq, p_.group * p_.q.length);
    for (int64_t first = 0; first < p_.k.length; first += kTileKeys) {
      FinishKeys(job, p_.KeysAt(batch, head, first), /*with_queries=*/true);
    }
    for (int64_t member = 0; member < p_.group; ++member) {
      p_.Unpack(dq.From(member * p_.q.length), job.outputs[kDQ], p_.q,
                {batch, head * p_.group + member, 0, p_.q.length}, p_.scale);
    }
  }

  void KeyTask(const Job& job, int64_t task) const {
    const int64_t head = task % key_heads_;
    FinishKeys(job, p_.KeysAt(head / p_.k.heads, head % p_.k.heads, task / key_heads_ * kTileKeys),
               /*with_queries=*/false);
  }

  Stretch BlockAt(int64_t batch, int64_t head, int64_t block) const {
    const int64_t first = block * kBlockQueries;
    return {batch, head, first, std::min(kBlockQueries, p_.q.length - first)};
  }

  // ForBands, for a tile that is not packed yet.
  template <typename Use>
  void ForBandsOfTile(const Job& job, const Stretch& queries, int64_t tile, const Use& use) const {
    const Stretch keys = p_.KeysAt(queries.batch, queries.head / p_.group, tile * kTileKeys);
    if (p_.SeenPart(job.inputs, queries, keys).size == 0) return;
    PackKeys(job, keys);
    ForBands(job, queries, keys, use);
  }

  void QueryTask(const Job& job, int64_t task) const {
    const int64_t head = task / blocks_;
    const Stretch queries =
        BlockAt(head / p_.q.heads, head % p_.q.heads, blocks_ - 1 - task % blocks_);
    Clear(dq_.In(job.mine), queries.size);
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      ForBandsOfTile(job, queries, tile,
                     [&](const Patch& patch) { AddQueryGradient(job, 0, patch); });
    }
    p_.Unpack(dq_.In(job.mine), job.outputs[kDQ], p_.q, queries, p_.scale);
  }

  void BiasTask(const Job& job, int64_t task) const {
    // The [batch, head, block, tile] that this task's part of the bias serves.
    int64_t begin[4];
    int64_t end[4] = {p_.batch, p_.q.heads, blocks_, tiles_};
    for (int d = 3; d >= 0; task /= bias_tasks_[d--]) {
      begin[d] = task % bias_tasks_[d];
      if (p_.bias_strides[d] != 0) end[d] = begin[d] + 1;
    }
    const bool has_rows = p_.bias_strides[2] != 0;
    const bool has_columns = p_.bias_strides[3] != 0;
    const Stretch first_queries = BlockAt(begin[0], begin[1], begin[2]);
    const Stretch first_keys = p_.KeysAt(0, 0, begin[3] * kTileKeys);
    const simd::Tile dbias = dbias_.In(job.mine);
    const simd::Block block{has_rows ? first_queries.size : 1, has_columns ? first_keys.size : 1,
                            dbias.stride, p_.bias_strides[2]};
    const auto add = [&](const Patch& patch) {
      for (int64_t row = 0; row < patch.rows; ++row) {
        const simd::Terms dscores{{dscores_.In(job.mine).Row(row)}};
        float* sums = dbias.Row(has_rows ? patch.row + row : 0);
        if (has_columns) {
          simd::FoldEach(simd::Fold::kSum, dscores, sums + patch.column, patch.columns);
        } else {
          *sums += simd::FoldRun(simd::Fold::kSum, dscores, patch.columns);
        }
      }
    };

    Clear(dbias, block.rows);
    for (int64_t batch = begin[0]; batch < end[0]; ++batch) {
      for (int64_t head = begin[1]; head < end[1]; ++head) {
        for (int64_t index = begin[2]; index < end[2]; ++index) {
          for (int64_t tile = begin[3]; tile < end[3]; ++tile) {
            ForBandsOfTile(job, BlockAt(batch, head, index), tile, add);
          }
        }
      }
    }
    const simd::Floats out{job.outputs[kDBias], p_.dtype};
    simd::ConvertBlock({dbias.data}, out + p_.BiasOffset(first_queries, 0, first_keys), block, 1);
  }

  AttentionProblem p_;
  int64_t key_heads_;  // In the whole batch.
  int64_t tiles_;
  int64_t blocks_;
  int64_t band_;
  bool by_heads_;
  Shape bias_tasks_;
  Parallel key_pass_, query_pass_, bias_pass_;
  WorkspaceLayout layout_;
  TileSlot queries_, douts_, keys_, transposed_keys_, transposed_values_;
  TileSlot weights_, dscores_, kept_, cap_slopes_;
  TileSlot dq_, dk_, dv_, dbias_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareAttentionGrad(const Call& call, const Context& context) {
  if (!AttentionPassOf(call.op).packed) {
    return std::make_unique<AttentionGradKernel>(call, false, context.threads);
  }
  return OnPackedOperands(
      std::make_shared<AttentionGradKernel>(UnpackedAttention(call), true, context.threads),
      /*is_gradient=*/true);
}

}  // namespace partita::cpu
