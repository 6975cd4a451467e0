#include "planner/baselines/random_plan.h"

#include <algorithm>
#include <array>
#include <random>

#include "planner/search/pipeline.h"

namespace partita {
namespace {

// The standard's distributions differ between libraries, and a seed should mean one plan.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int Below(size_t count) { return engine_() % count; }

  template <typename T>
  void Shuffle(std::vector<T>& values) {
    for (size_t i = values.size(); i > 1; --i) std::swap(values[i - 1], values[Below(i)]);
  }

  Mesh AnyMesh(int ranks) {
    std::vector<Mesh> meshes;
    for (int axes = 0; axes <= 3; ++axes)
      std::ranges::copy(MeshesOf(ranks, axes), std::back_inserter(meshes));
    return meshes[Below(meshes.size())];
  }

  Layout AnyLayout(const Mesh& mesh, int factors, bool may_be_partial) {
    std::vector<int> axes = RankRange(mesh.axes());
    Shuffle(axes);
    const int lowest = may_be_partial ? Layout::kPartial : Layout::kReplicated;
    Layout layout;
    for (const int axis : axes) layout = layout.With(axis, lowest + Below(factors - lowest));
    return layout;
  }

 private:
  std::mt19937_64 engine_;
};

std::vector<OperatorId> AnyBounds(const SearchSpace& space, int chunks, Dice& dice) {
  const OperatorId end = space.step().operators.size();
  std::vector<OperatorId> bounds = RankRange(end - 1, 1);
  std::erase_if(bounds, [&](OperatorId place) { return !space.CanCutAt(place); });
  if (std::ssize(bounds) + 1 < chunks) {
    throw InputError(
        "the model can be cut into at most {} chunks, not {}: lower `stages` or `interleave`",
        bounds.size() + 1, chunks);
  }
  dice.Shuffle(bounds);
  bounds.resize(chunks - 1);
  bounds.insert(bounds.end(), {0, end});
  std::ranges::sort(bounds);
  return bounds;
}

void ChooseLayouts(const StepGraph& step, TensorId t, const Mesh& mesh, Dice& dice,
                   StageLayouts& layouts) {
  const auto any = [&](bool may_be_partial) {
    return dice.AnyLayout(mesh, step.types[t].factors.size(),
                          may_be_partial && step.uses[t].has_gradient);
  };
  if (!step.IsParameter(t)) {
    if (!step.IsFree(t) && dice.Below(3) == 0) layouts.shared[t] = any(true);
  } else if (dice.Below(4) == 0) {
    layouts.parameters[t] = {any(true), any(false), any(true), any(false)};
  } else {
    const Layout use = any(true);
    layouts.parameters[t] =
        ShardParameter(step.types[t], use, {dice.Below(4), mesh.all_axes()}, {mesh});
  }
}

// Three in four of the blocks and of the parameters, as far as `what` names them.
void OffloadSome(const StepGraph& step, Offload what, Dice& dice, Plan& plan) {
  OffloadAll(step, what, plan);
  bool stays = false;
  for (OperatorId op = 0; op < std::ssize(plan.operators); ++op) {
    if (op == 0 || step.operators[op].block != step.operators[op - 1].block)
      stays = dice.Below(4) == 0;
    if (stays) plan.operators[op].offload = false;
  }
  for (StageLayouts& stage : plan.layouts) {
    for (auto& [t, layouts] : stage.parameters) layouts.state_on_host &= dice.Below(4) > 0;
  }
}

// Most operators follow their block, so that runs of them share slices.
void ChooseSlices(const StepGraph& step, Dice& dice, Plan& plan) {
  constexpr std::array kOverlaps = {0, 0, 1, 2, 3};
  constexpr std::array kSlices = {1, 1, 1, 1, 2, 3};
  plan.tp_overlap = kOverlaps[dice.Below(kOverlaps.size())];
  int of_block = 1;
  for (size_t op = 0; op < step.operators.size(); ++op) {
    if (op == 0 || step.operators[op].block != step.operators[op - 1].block)
      of_block = kSlices[dice.Below(kSlices.size())];
    plan.operators[op].slices = dice.Below(8) > 0 ? of_block : kSlices[dice.Below(kSlices.size())];
  }
}

}  // namespace

Plan RandomPlan(const SearchSpace& space) {
  const PlanRequest& request = space.request();
  const SearchOptions& options = request.options;
  const StepGraph& step = request.step;
  Dice dice(options.strategy.seed);
  const Outline outline =
      RoundRobin(EvenSizes(request.cluster.devices, options.stages.value_or(1)),
                 options.interleave.value_or(1), options.microbatches.value_or(1),
                 options.schedule.value_or(ScheduleKind::k1F1B));
  std::vector<Stage> stages;
  for (const Outline::Group& group : outline.stages)
    stages.push_back({group.ranks, dice.AnyMesh(group.ranks.size())});
  Plan plan{request.cluster.devices, request.batch,
            outline.microbatches,    outline.schedule,
            DeviceManager(stages),   std::vector<StageLayouts>(stages.size()),
            outline.chunk_stages};

  const std::vector<OperatorId> bounds = AnyBounds(space, plan.chunks(), dice);
  BlockMode mode = BlockMode::kNone;
  for (OperatorId id = 0; id < std::ssize(step.operators); ++id) {
    const Operator& op = step.operators[id];
    if (id == 0 || op.block != step.operators[id - 1].block)
      mode = space.modes()[dice.Below(space.modes().size())];
    const int chunk = std::ranges::upper_bound(bounds, id) - bounds.begin() - 1;
    const int stage = plan.chunk_stages[chunk];
    const Mesh& mesh = stages[stage].mesh;
    plan.operators.push_back({chunk, dice.AnyLayout(mesh, step.KindOf(id).factors().size(), false),
                              RecomputeOf(mode, op)});
    for (const TensorId t : op.inputs) ChooseLayouts(step, t, mesh, dice, plan.layouts[stage]);
  }
  if (!space.routed().empty()) {
    // The smaller ones force further rounds.
    constexpr std::array kCapacities = {0.25, 0.5, 1.0, 2.0};
    plan.exchange = {kCapacities[dice.Below(kCapacities.size())], dice.Below(2) == 1};
  }
  ChooseSlices(step, dice, plan);
  if (options.offload) OffloadSome(step, *options.offload, dice, plan);
  return plan;
}

}  // namespace partita
