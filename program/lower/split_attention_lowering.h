#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "program/lower/reshard_lowering.h"
#include "program/lower/stage_context.h"

namespace partita {

// Self-attention whose sequence is split (cost_model/split_attention.h), for one micro-batch on one
// rank. A pass keeps nothing of other ranks for the next. All ranks of a stage must make the same
// calls.
class SplitAttentionLowering {
 public:
  SplitAttentionLowering(const StageContext& context, ReshardLowering& reshard);
  ~SplitAttentionLowering();
  SplitAttentionLowering(const SplitAttentionLowering&) = delete;
  SplitAttentionLowering& operator=(const SplitAttentionLowering&) = delete;

  // Emits a kind's node and returns its outputs, if it is such attention or its gradient. `call`
  // has this rank's shards, and must outlive this.
  std::optional<std::vector<Held>> Emit(const OperatorKind& kind, NodeId n, Layout strategy,
                                        const Call& call, const std::vector<BufferId>& inputs);

 private:
  struct Shared;
  class Pass;

  const StageContext& context_;
  ReshardLowering& reshard_;
  std::map<const Call*, std::unique_ptr<Shared>> shared_;
};

}  // namespace partita
