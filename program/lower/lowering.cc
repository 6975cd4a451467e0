#include "program/lower/lowering.h"

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>

#include "program/lower/microbatch_lowering.h"
#include "program/lower/once_steps.h"
#include "program/lower/schedule.h"
#include "program/passes/arena.h"
#include "program/passes/fusion/fusion.h"

namespace partita {
namespace {

class PlanLowering {
 public:
  PlanLowering(const StepGraph& step, const Plan& plan, const Cluster& cluster,
               const LoweringOptions& options)
      : step_(step),
        plan_(plan),
        cluster_(cluster),
        options_(options),
        schedules_(MakeSchedules(plan, FindCrossings(step, plan), step.training)) {
    for (int microbatch = 0; microbatch < plan.microbatches; ++microbatch) {
      const Variant variant{plan.RowsOf(microbatch),
                            step.training && microbatch + 1 == plan.microbatches};
      if (variants_.empty() || variants_.back() != variant) variants_.push_back(variant);
      variant_of_.push_back(variants_.size() - 1);
    }
  }

  Program Lower(int rank) {
    ProgramBuilder builder(rank);
    Program& program = builder.program();
    program.settings =
        builder.NewPersistent(kSettingCount * sizeof(double), MemoryKind::kOptimizer);
    program.seed =
        builder.NewPersistent(SizeOf(step_.types[step_.loss_sum].dtype), MemoryKind::kOptimizer);
    for (int m = 0; m < plan_.microbatches; ++m) program.first_rows.push_back(plan_.FirstRowOf(m));

    builder.StartSegment(Phase::kBegin);
    const bool counts = rank == 0 && step_.count == kNone;
    TotalsLowering totals(builder, counts ? step_.slots * (plan_.batch / step_.batch) : 0);
    const std::optional<DeviceManager::Place> place = plan_.devices.PlaceOf(rank);
    if (place) {
      LowerStage({step_, plan_, cluster_, options_, place->stage, place->member, builder}, totals);
    } else {
      builder.StartSegment(Phase::kUpdate);
      totals.Reduce(plan_.ranks);
    }
    if (options_.fuse) Fuse(program, builder.exposed());
    ReuseInputs(program);
    Schedule(place ? schedules_[place->stage] : std::vector<Task>(), program);
    LayOutArena(program);
    SeparateOnceSteps(program);
    return std::move(program);
  }

 private:
  ReshardLowering ReshardingFor(const StageContext& context, int64_t rows) {
    MeshLinks links = MeshLinks::Of(cluster_, context.stage());
    std::unique_ptr<Resharder>& resharder = resharders_[{links, rows}];
    if (!resharder) resharder = std::make_unique<Resharder>(cluster_, std::move(links), rows);
    return {context.builder, *resharder, context.stage(), context.member, cluster_.overlaps};
  }

  void LowerStage(const StageContext& context, TotalsLowering& totals) {
    ReshardLowering for_parameters = ReshardingFor(context, plan_.RowsOf(0));
    ParameterLowering parameters(context, for_parameters);
    for (int v = 0; v < std::ssize(variants_); ++v) {
      ReshardLowering reshard = ReshardingFor(context, variants_[v].rows);
      LowerMicrobatch(context, variants_[v], v, reshard, parameters, totals);
    }
    context.builder.StartSegment(Phase::kUpdate);
    parameters.Update(totals);
  }

  void Schedule(const std::vector<Task>& tasks, Program& program) const {
    std::erase_if(program.segments, [](const Segment& segment) { return segment.steps.empty(); });
    std::map<std::tuple<Phase, int, int, int>, int> segments;
    for (const Segment& segment : program.segments) {
      segments.emplace(
          std::tuple(segment.phase, segment.chunk, segment.peer_chunk, segment.variant),
          segments.size());
    }
    program.schedule = {{0, 0}};
    int last_exchange = kNone;
    for (const auto [phase, chunk, microbatch, peer_chunk, exchange, takes_turns] : tasks) {
      const auto found = segments.find({phase, chunk, peer_chunk, variant_of_[microbatch]});
      if (found == segments.end()) continue;
      program.schedule.back().with_next = exchange != kNone && exchange == last_exchange;
      program.schedule.push_back({found->second, microbatch});
      last_exchange = exchange;
    }
    program.schedule.push_back({static_cast<int>(segments.size()) - 1, plan_.microbatches - 1});
  }

  const StepGraph& step_;
  const Plan& plan_;
  const Cluster& cluster_;
  const LoweringOptions& options_;
  const std::vector<std::vector<Task>> schedules_;
  std::vector<Variant> variants_;
  std::vector<int> variant_of_;
  std::map<std::pair<MeshLinks, int64_t>, std::unique_ptr<Resharder>> resharders_;
};

}  // namespace

std::vector<Program> Lower(const StepGraph& step, const Plan& plan, const Cluster& cluster,
                           const LoweringOptions& options, const std::vector<int>& ranks) {
  PlanLowering lowering(step, plan, cluster, options);
  std::vector<Program> programs;
  programs.reserve(ranks.size());
  for (const int rank : ranks) programs.push_back(lowering.Lower(rank));
  return programs;
}

}  // namespace partita
