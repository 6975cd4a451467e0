#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "cost_model/device_manager.h"
#include "graph/layout.h"
#include "ops_info/step/step_graph.h"

namespace partita {

enum class ScheduleKind : uint8_t { kGPipe, k1F1B, kZeroBubble };

// Such as "1f1b".
std::string_view NameOf(ScheduleKind kind);
// Throws InputError.
ScheduleKind ParseSchedule(std::string_view name);

enum class Recompute : uint8_t {
  kNone,
  kNeeded,  // Its outputs are dropped, and computed again if a gradient reads them.
  kWhole,   // Its outputs are dropped, and it always runs again before its block's gradients.
};

struct OperatorPlan {
  int chunk = 0;
  Layout strategy;
  Recompute recompute = Recompute::kNone;
  // If it treats each token alone, it runs over so many slices of a rank's part of the sequence.
  // Neighbours in a block that agree finish one slice before they begin the next.
  int slices = 1;
  // What its gradient or its second run reads from the forward pass waits on the host.
  bool offload = false;
};

// ZeRO's stages are settings of these: 1 shards `state`, 2 also `gradient`, and 3 (FSDP) also
// `storage`.
struct ParameterLayouts {
  Layout use;       // As for a shared tensor.
  Layout storage;   // Of the copy that operators read, between their uses of it.
  Layout gradient;  // Of the sum over micro-batches. It may be partial.
  Layout state;     // Of the master weights and the optimizer's moments.
  // They stay on the host between updates, but for master weights that are `storage` itself.
  bool state_on_host = false;

  bool IsGatheredForUse() const { return storage != use.WithoutPartial(); }
};

struct StageLayouts {
  // A shared tensor takes this layout once, so that one gather serves all its readers. Where the
  // layout is partial the tensor is replicated, and its readers' gradients add up unreduced.
  std::map<TensorId, Layout> shared;
  std::map<TensorId, ParameterLayouts> parameters;
};

// For the operators whose tokens travel to their experts.
struct ExchangePlan {
  // What a rank can receive in one round, as a multiple of its even share.
  double capacity = kMostCapacity;
  // One micro-batch's exchanges run under another's compute, if the plan TakesTurns.
  bool overlaps = false;
};

// How one StepGraph is split. A chunk is a part of the model that one stage runs in one go, and
// it reads only from chunks before it.
struct Plan {
  int ranks = 1;
  // A multiple of the graph's batch where rows are coupled: then each micro-batch is one of those.
  int64_t batch = 1;
  int microbatches = 1;
  ScheduleKind schedule = ScheduleKind::k1F1B;
  DeviceManager devices;
  std::vector<StageLayouts> layouts;  // For each stage.
  std::vector<int> chunk_stages;
  std::vector<OperatorPlan> operators;
  ExchangePlan exchange;
  // Above 0, tensor-parallel traffic runs under products, and both are cut into so many slices.
  // With 1, nothing is cut, and only the weights' gradients hide traffic.
  int tp_overlap = 0;

  int chunks() const { return chunk_stages.size(); }
  int StageOf(OperatorId op) const { return chunk_stages[operators[op].chunk]; }
  // The larger micro-batches come first.
  int64_t RowsOf(int microbatch) const;
  int64_t FirstRowOf(int microbatch) const;
};

// What may wait in the host's memory.
struct Offload {
  bool optimizer = false;
  bool activations = false;

  bool operator==(const Offload&) const = default;
};

// Sends all of `what` to the host, and leaves the plan's other choices as they are.
void OffloadAll(const StepGraph& step, Offload what, Plan& plan);

// Whether chunk c is on stage c % stages, and all stages have equally many.
bool GoesRound(const Plan& plan);

// Whether any operator's tokens travel.
bool HasExchange(const StepGraph& step, const Plan& plan);

// Whether one micro-batch's forward pass and another's backward pass take turns at their exchanges.
// The plan must ask for it, and have a schedule in which such passes alternate.
bool TakesTurns(const StepGraph& step, const Plan& plan);

// The layout in which a stage shares a computed tensor, also with other stages. Without an entry
// in the plan it is the producer's, reduced.
Layout SharedLayout(const StepGraph& step, const Plan& plan, int stage, TensorId tensor);

// A tensor that passes between stages.
struct Crossing {
  TensorId tensor = kNone;
  int from_chunk = 0;
  int to_chunk = 0;  // The first on its stage to read it.
  bool returns_gradient = false;
};

std::vector<Crossing> FindCrossings(const StepGraph& step, const Plan& plan);

}  // namespace partita
