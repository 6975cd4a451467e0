#include <algorithm>
#include <map>
#include <tuple>

#include "api/report/sections.h"
#include "ops_info/step/strategy.h"
#include "planner/explain/summary.h"

namespace partita::report {
namespace {

// A block, or kNone for what lies outside all blocks, and a stage. A cut may part a block.
using BlockOnStage = std::pair<int, int>;

struct Collective {
  Phase phase = Phase::kForward;
  TrafficKind kind = TrafficKind::kAllReduce;
  std::vector<int> axes;  // None if it leaves the stage.
  int ranks = 0;

  auto operator<=>(const Collective&) const = default;
};

struct Totals {
  int64_t count = 0;
  double bytes = 0;
};

struct Contents {
  std::vector<OperatorId> operators;
  std::map<Collective, Totals> collectives;
};

// The mesh axes along which a group of the stage's first rank lies.
std::vector<int> AxesOf(const std::vector<int>& group, const Stage& stage) {
  std::vector<int> axes;
  for (int axis = 0; axis < stage.mesh.axes(); ++axis) {
    const int neighbour = stage.Group(0, Only(axis))[1];
    if (std::ranges::count(group, neighbour) > 0) axes.push_back(axis);
  }
  return axes;
}

// Messages have segments of their own, and count as a part of their pass.
Phase PassOf(Phase phase) {
  if (phase == Phase::kExpectForward || phase == Phase::kSendForward) return Phase::kForward;
  return phase == Phase::kExpectBackward || phase == Phase::kSendBackward ? Phase::kBackward
                                                                          : phase;
}

void AddCollectives(const StepGraph& step, const Plan& plan, int stage, const Program& program,
                    std::map<BlockOnStage, Contents>& blocks) {
  std::vector<int64_t> runs(program.segments.size());
  for (const ScheduleEntry& entry : program.schedule) ++runs[entry.segment];
  std::vector<std::vector<int>> axes;
  axes.reserve(program.groups.size());
  for (const std::vector<int>& group : program.groups)
    axes.push_back(AxesOf(group, plan.devices.stages()[stage]));
  for (size_t s = 0; s < runs.size(); ++s) {
    const Segment& segment = program.segments[s];
    for (const Step& action : segment.steps) {
      const auto* traffic = std::get_if<TrafficStep>(&action.action);
      if (traffic == nullptr || action.in_rounds || runs[s] == 0) continue;
      const int members = traffic->peer != kNone ? 2 : program.groups[traffic->group].size();
      const bool in_block = action.op != kNone && traffic->in_stage;
      Contents& block = blocks[{in_block ? step.operators[action.op].block : kNone, stage}];
      Totals& totals = block.collectives[{
          PassOf(segment.phase), traffic->kind,
          traffic->in_stage ? axes[traffic->group] : std::vector<int>(), members}];
      totals.count += runs[s];
      totals.bytes += 1.0 * runs[s] * traffic->Bytes();
    }
  }
}

std::string_view SplitOf(const OperatorKind& kind, int factor) {
  if (factor < 0) return "replicated";
  if (kind.TokenFactorOf(factor) != kNone) return "exchange";
  if (kind.roles[factor] == Role::kExperts) return "experts";
  if (kind.roles[factor] == Role::kBatch) return "batch";
  return kind.roles[factor] == Role::kSequence ? "sequence" : "tensor";
}

Data OperatorData(const StepGraph& step, const Plan& plan, OperatorId id) {
  const Operator& op = step.operators[id];
  const OperatorKind& kind = step.KindOf(id);
  const int stage = plan.StageOf(id);
  const Mesh& mesh = plan.devices.stages()[stage].mesh;
  const Layout strategy = plan.operators[id].strategy;
  Data splits = Data::array();
  for (int axis = 0; axis < mesh.axes(); ++axis) splits.push_back(SplitOf(kind, strategy.At(axis)));
  Data weights = Data::array();
  for (const TensorId t : op.inputs) {
    if (!step.IsParameter(t)) continue;
    Data zero = Data::array();
    for (int axis = 0; axis < mesh.axes(); ++axis)
      zero.push_back(ZeroLevel(plan.layouts[stage].parameters.at(t), axis));
    weights.push_back({{"name", step.tensor(t).name},
                       {"shape", step.tensor(t).shape},
                       {"trained", step.uses[t].has_gradient},
                       {"zero", std::move(zero)}});
  }
  return {{"name", op.name},
          {"type", kind.node().op},
          {"main", IsMainOperator(step, id)},
          {"cuts", ToString(CutsOfInputs(kind, strategy, mesh))},
          {"splits", std::move(splits)},
          {"recomputed", plan.operators[id].recompute != Recompute::kNone},
          {"offloaded", plan.operators[id].offload},
          {"weights", std::move(weights)}};
}

}  // namespace

Data BlocksData(const StepGraph& step, const Plan& plan, const std::vector<Program>& programs) {
  std::map<BlockOnStage, Contents> blocks;
  for (OperatorId op = 0; op < std::ssize(step.operators); ++op)
    blocks[{step.operators[op].block, plan.StageOf(op)}].operators.push_back(op);
  for (int s = 0; s < std::ssize(programs) && plan.ranks > 1; ++s)
    AddCollectives(step, plan, s, programs[s], blocks);

  Data list = Data::array();
  for (const auto& [place, contents] : blocks) {
    Data operators = Data::array();
    for (const OperatorId op : contents.operators)
      operators.push_back(OperatorData(step, plan, op));
    Data collectives = Data::array();
    for (const auto& [collective, totals] : contents.collectives) {
      collectives.push_back({{"phase", NameOf(collective.phase)},
                             {"kind", NameOf(collective.kind)},
                             {"axes", collective.axes},
                             {"ranks", collective.ranks},
                             {"count", totals.count},
                             {"bytes", totals.bytes}});
    }
    list.push_back({{"block", place.first == kNone ? Data() : Data(place.first)},
                    {"stage", place.second},
                    {"operators", std::move(operators)},
                    {"collectives", std::move(collectives)}});
  }
  return list;
}

}  // namespace partita::report
