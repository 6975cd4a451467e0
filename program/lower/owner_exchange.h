#pragma once

// Moves tensors between their shards and one member each, which holds its own whole. Tensors that
// are split along the same axes share their collectives. All members must make the same calls.

#include <vector>

#include "cost_model/device_manager.h"
#include "graph/layout.h"
#include "program/lower/program_builder.h"

namespace partita {

struct OwnedTensor {
  FactoredType type;
  Layout layout;  // Of its shards. It is not partial.
  int owner = 0;  // A member of the stage.
  BufferId shard = kNone;
  BufferId whole = kNone;  // On its owner.
};

// Both take the tensors in the order of their owners. One fills in `whole`, and the other `shard`.
void GatherOnOwners(ProgramBuilder& builder, const Stage& stage, int member,
                    std::vector<OwnedTensor>& tensors);
void ScatterFromOwners(ProgramBuilder& builder, const Stage& stage, int member,
                       std::vector<OwnedTensor>& tensors);

}  // namespace partita
