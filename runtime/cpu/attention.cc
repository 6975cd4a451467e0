#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/arithmetic.h"
#include "ops_info/fused/parts.h"
#include "runtime/cpu/attention_problem.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"

namespace partita::cpu {
namespace {

// A task's queries, which share the cost of packing each tile of keys.
constexpr int64_t kBlockQueries = 8 * kBandQueries;

// Goes through the keys a tile at a time, keeping a running softmax for each query.
class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Call& call, bool packed, int threads)
      : p_(call, packed),
        block_(std::min(kBlockQueries, p_.q.length)),
        blocks_(CeilDiv(p_.q.length, block_)),
        parallel_(threads, p_.batch * p_.q.heads * blocks_,
                  block_ * p_.k.length * (4 + (p_.q.width + p_.v.width) / 8)),
        queries_(layout_, block_, p_.q.width),
        keys_(layout_, p_.k.width, p_.tile_keys),
        values_(layout_, p_.tile_keys, p_.v.width),
        scores_(layout_, std::min(kBandQueries, block_), p_.tile_keys),
        weighted_(layout_, block_, p_.v.width) {}

  int64_t WorkspaceBytes() const override { return parallel_.workers() * layout_.bytes(); }

  void Run(Inputs inputs, Outputs outputs, void* workspace) override {
    p_.Share(parallel_, [&](int64_t task, int worker) {
      // Under a causal mask the last block takes longest, so it starts first.
      const int64_t first = (blocks_ - 1 - task % blocks_) * block_;
      const int64_t head = task / blocks_;
      const Stretch queries{head / p_.q.heads, head % p_.q.heads, first,
                            std::min(block_, p_.q.length - first)};
      Attend(inputs, outputs, queries, layout_.OfWorker(workspace, worker));
    });
  }

 private:
  simd::RunningSoftmax BeforeAnyKey(Inputs inputs, int64_t head) const {
    if (!p_.has_sinks) return {-std::numeric_limits<float>::infinity(), 0};
    return {static_cast<const float*>(inputs[*p_.input_at.sinks])[head], 1};
  }

  void Attend(Inputs inputs, Outputs outputs, const Stretch& queries, void* mine) const {
    const simd::Tile weighted = weighted_.In(mine);
    simd::RunningSoftmax softmax[kBlockQueries];
    std::fill_n(softmax, queries.size, BeforeAnyKey(inputs, queries.head));
    std::fill(weighted.data, weighted.Row(queries.size), 0.0F);
    p_.Pack(inputs[0], p_.q, queries, queries_.In(mine), p_.scale);

    const Stretch seen =
        p_.SeenPart(inputs, queries, {queries.batch, queries.head / p_.group, 0, p_.k.length});
    for (int64_t done = 0; done < seen.size; done += kTileKeys) {
      const Stretch keys{seen.batch, seen.head, seen.first + done,
                         std::min(kTileKeys, seen.size - done)};
      p_.PackTransposed(inputs[1], p_.k, keys, keys_.In(mine));
      p_.Pack(inputs[2], p_.v, keys, values_.In(mine));
      for (int64_t band = 0; band < queries.size; band += kBandQueries) {
        Absorb(inputs, queries, band, keys, softmax, mine);
      }
    }

    float* log_sums = static_cast<float*>(outputs[1]) + p_.log_sums.OffsetOf(queries);
    for (int64_t row = 0; row < queries.size; ++row) {
      const auto [largest, sum] = softmax[row];
      const float factor = sum == 0 ? 0 : 1 / sum;
      for (int64_t i = 0; i < p_.v.width; ++i) weighted.Row(row)[i] *= factor;
      log_sums[row * p_.log_sums.stride()] = largest + std::log(sum);
    }
    p_.Unpack(weighted, outputs[0], p_.out, queries);
  }

  // Takes the packed keys into the band of queries that starts at row `band`.
  void Absorb(Inputs inputs, const Stretch& queries, int64_t band, const Stretch& keys,
              simd::RunningSoftmax* softmax, void* mine) const {
    const Stretch at{queries.batch, queries.head, queries.first + band,
                     std::min(kBandQueries, queries.size - band)};
    const Stretch seen = p_.SeenPart(inputs, at, keys);
    if (seen.size == 0) return;
    const int64_t skipped = seen.first - keys.first;
    const simd::Tile weighted = weighted_.In(mine).From(band);
    simd::Multiply({queries_.In(mine).From(band), keys_.In(mine).From(0, skipped), scores_.In(mine),
                    at.size, seen.size, p_.q.width});
    const simd::Scores scores = p_.ScoresOf(inputs, scores_.In(mine), at, seen);
    simd::AbsorbScores(scores, softmax + band, weighted, p_.v.width);
    for (int64_t row = 0; p_.dropout > 0 && row < at.size; ++row) {
      float* line = scores.tile.Row(row);
      p_.Drop(inputs, at, row, seen, line, line, scores.Visible(row));
    }
    simd::Multiply({.a = scores.tile,
                    .b = values_.In(mine).From(skipped),
                    .c = weighted,
                    .m = at.size,
                    .n = p_.v.width,
                    .k = scores.columns,
                    .addend = weighted});
  }

  AttentionProblem p_;
  int64_t block_;
  int64_t blocks_;
  Parallel parallel_;
  WorkspaceLayout layout_;
  TileSlot queries_, keys_, values_, scores_, weighted_;
};

}  // namespace

std::unique_ptr<Kernel> PrepareAttention(const Call& call, const Context& context) {
  if (!AttentionPassOf(call.op).packed)
    return std::make_unique<AttentionKernel>(call, false, context.threads);
  return OnPackedOperands(
      std::make_shared<AttentionKernel>(UnpackedAttention(call), true, context.threads),
      /*is_gradient=*/false);
}

}  // namespace partita::cpu
