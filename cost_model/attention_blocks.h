#pragma once

// How a GPU cuts attention into blocks of matrix products. The price, the prediction of memory and
// the CUDA back end all read it.

#include <array>
#include <cstdint>

#include "ops_info/attention_description.h"

namespace partita {

// What cuDNN's fused kernels lack on every GPU runs in our own, in tiles, or else in blocks. So
// does a long gradient that must be repeatable. For any other call, no split changes the answers.
bool RunsInTiles(const AttentionDescription& attention);
bool NeedsBlocks(const AttentionDescription& attention);

// A *head* here is one key head of one item of the batch. Its *rows* are its queries, each followed
// by the others of its group, so that one product serves the whole group.
//
// A *round* copies some heads into the workspace. It then takes a *block* of their queries at a
// time through all the keys that those can see, so every row of scores is whole.
struct AttentionBlocks {
  // What the workspace holds for each head of a round. A pass has no bytes for what it does not
  // use.
  enum Part : uint8_t {
    kQueries,  // These four have the operands' type.
    kKeys,
    kValues,
    kOutSlopes,
    kResults,  // These are float32. The results are out, or dq.
    kKeySlopes,
    kValueSlopes,
    kRowFactors,
    kScores,
    kWeightSlopes,
    kNarrowWeights,  // These two are for 16-bit products. In float32 they overwrite the two above.
    kNarrowScoreSlopes,
    kParts,
  };

  struct Range {
    int64_t begin = 0;
    int64_t size = 0;
  };

  explicit AttentionBlocks(const AttentionDescription& sizes);

  int64_t Blocks() const;
  int64_t Rounds() const;
  Range QueriesOf(int64_t block) const;
  // Covers every key that those queries may see, whatever their documents, in whole steps of the
  // padding. `first_query` is the global position of the rank's first query.
  Range KeysOf(Range queries, int64_t first_query) const;

  AttentionDescription sizes;
  // Padded, so that every matrix starts on a boundary of 256 bytes and suits the tensor cores.
  int64_t rows, keys, width, value_width;
  int64_t budget;  // For all parts. Only a single head that needs more exceeds it.
  int64_t block_queries;
  std::array<int64_t, kParts> head_bytes = {};
  // A round has some of one item's heads, or all the heads of some items.
  int64_t round_items, round_heads;
};

}  // namespace partita
