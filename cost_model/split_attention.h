#pragma once

// How self-attention runs where its sequence is split over ranks. The price and the lowering both
// read it. docs/architecture.md tells the whole story.

#include <cstdint>
#include <optional>
#include <vector>

#include "cost_model/resharding.h"
#include "ops_info/attention_description.h"
#include "ops_info/step/operator_kind.h"

namespace partita {

// One pass. A *round* fetches some of the keys and values, while the round before it computes.
struct SplitAttention {
  enum class Keys : uint8_t {
    kWholeRows,  // All the keys of some heads.
    // One slice of each rank's keys. Queries meet their own rank's keys at home, and the results
    // are joined by their log-sum-exp.
    kSlices,
    kNearby,  // Only those that a window reaches.
  };

  // Nothing unless the node is attention or its gradient, with its sequence split by `strategy`.
  static std::optional<SplitAttention> Of(const OperatorKind& kind, NodeId n, Layout strategy,
                                          const Resharder& resharder);

  int rounds() const { return head_rounds * slices; }
  // How many keys before a rank's first query its window reaches.
  int64_t reach() const { return sizes.mask.window - 1; }

  // Of the member with the largest shards. Its keys are those that it holds.
  OpTypes types;
  AttentionDescription sizes;

  std::vector<int> axes;  // That split the sequence, outermost first.
  AxisSet axis_set = 0;
  int members = 1;     // Along them.
  int64_t length = 0;  // Of the whole sequence.
  int64_t blocks = 0;  // The equal parts of it that the members share out.

  // Each member gives the second half of its queries to its mirror, the one that is as far from the
  // other end. All then have the same causal work.
  bool swaps = false;
  Keys keys = Keys::kWholeRows;
  int head_rounds = 1;
  int slices = 1;
};

// Into how many equal parts a rank's heads can be cut, each a box within its shard of the queries.
int64_t HeadPartsOf(const Shard& queries, int64_t key_heads);

}  // namespace partita
