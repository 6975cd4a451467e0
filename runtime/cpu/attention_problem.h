#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "ops_info/attention_description.h"
#include "runtime/cpu/make_kernel.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/floats.h"
#include "runtime/cpu/simd/map.h"
#include "runtime/cpu/simd/product.h"
#include "runtime/cpu/simd/tile.h"

namespace partita::cpu {

// The scores that are at hand at one time, in the first-level cache: a band of queries against a
// tile of keys.
inline constexpr int64_t kBandQueries = 32;
inline constexpr int64_t kTileKeys = 128;

// Neighbouring positions of one head of one row of the batch.
struct Stretch {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first = 0;
  int64_t size = 0;
};

// An operand of shape [batch, length, heads, width], which may be some heads of a packed one.
struct HeadLayout {
  explicit HeadLayout(const Shape& shape)
      : length(shape[1]), heads(shape[2]), width(shape[3]), stored_heads(heads) {}

  int64_t OffsetOf(const Stretch& at) const {
    return ((at.batch * length + at.first) * stored_heads + first_head + at.head) * width;
  }
  int64_t stride() const { return stored_heads * width; }

  int64_t length;
  int64_t heads;
  int64_t width;
  int64_t stored_heads;
  int64_t first_head = 0;
};

// A tile's place in one worker's workspace.
class TileSlot {
 public:
  TileSlot(WorkspaceLayout& layout, int64_t rows, int64_t columns);
  simd::Tile In(void* workspace) const { return {slot_.In(workspace), stride_}; }

 private:
  int64_t stride_;
  Slot<float> slot_;
};

// What attention's two passes share: sizes, masks, and the ways in and out of tiles.
struct AttentionProblem : AttentionDescription {
  // `call` has three operands for the queries, keys and values. If `in_one_tensor`, they all point
  // to one packed tensor, and so do their gradients.
  AttentionProblem(const Call& call, bool in_one_tensor);

  // Those that the query in row `row` of `queries` sees.
  KeyRange KeysOf(Inputs inputs, const Stretch& queries, int64_t row) const {
    const int64_t position = queries.first + row;
    if (!has_documents) return mask.KeysOf(first_query + position, k.length);
    const auto* starts = static_cast<const int64_t*>(inputs[*input_at.document_starts]);
    return mask.KeysOf(first_query + position, k.length,
                       starts[queries.batch * q.length + position]);
  }

  // The part of `keys` that any of `queries` sees. It skips only whole vectors of them.
  Stretch SeenPart(Inputs inputs, const Stretch& queries, const Stretch& keys) const {
    const int64_t begin = std::max(KeysOf(inputs, queries, 0).begin, keys.first);
    const int64_t end =
        std::min(KeysOf(inputs, queries, queries.size - 1).end, keys.first + keys.size);
    const int64_t first = begin - (begin - keys.first) % simd::kMaxLanes;
    return {keys.batch, keys.head, first, begin < end ? end - first : 0};
  }

  // Makes scores of `dots`, those of `band` with the part of the keys that it sees. Before a
  // query's first key they are minus infinity. `cap_slopes` is as for simd::CapScores.
  simd::Scores ScoresOf(Inputs inputs, simd::Tile dots, const Stretch& band, const Stretch& seen,
                        simd::Tile cap_slopes = {}) const;

  // Short sequences make even tasks, and their operands are still in the cache of the thread that
  // wrote them.
  template <typename Body>
  void Share(const Parallel& parallel, const Body& body) const {
    k.length <= kTileKeys ? parallel.ForShares(body) : parallel.ForTasks(body);
  }

  // The tile of keys that starts at `first`.
  Stretch KeysAt(int64_t batch, int64_t key_head, int64_t first) const {
    return {batch, key_head, first, std::min(kTileKeys, k.length - first)};
  }

  void Pack(const void* operand, const HeadLayout& layout, const Stretch& at, simd::Tile to,
            float factor = 1) const;
  void PackTransposed(const void* operand, const HeadLayout& layout, const Stretch& at,
                      simd::Tile to) const;
  void Unpack(simd::Tile from, void* operand, const HeadLayout& layout, const Stretch& at,
              float factor = 1) const;

  // These take the scores of row `row` of `queries` against the first `size` of `keys`.
  int64_t BiasOffset(const Stretch& queries, int64_t row, const Stretch& keys) const;
  void AddBias(Inputs inputs, const Stretch& queries, int64_t row, const Stretch& keys,
               float* scores, int64_t size) const;
  // Null `weights` stand for ones.
  void Drop(Inputs inputs, const Stretch& queries, int64_t row, const Stretch& keys,
            const float* weights, float* dropped, int64_t size) const;

  HeadLayout q, k, v, out, log_sums;
  int64_t tile_keys;
  int64_t first_query;  // The global position of the first local query.

  Shape bias_strides;  // Along [batch, heads, queries, keys]; 0 where it is broadcast.
  simd::Map add;

  // The global row of [batch, heads] is the sum of a term for each, and one for the micro-batch.
  std::vector<int64_t> batch_terms, head_terms;
  int64_t micro_batch_stride;
  int64_t global_queries;
};

// Gives `kernel` the packed first input three times, and if `is_gradient` the first output too.
std::unique_ptr<Kernel> OnPackedOperands(const std::shared_ptr<Kernel>& kernel, bool is_gradient);

}  // namespace partita::cpu
