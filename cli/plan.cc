#include "api/planning.h"
#include "api/report/report.h"
#include "api/trace.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "io/file.h"
#include "planner/summary.h"

namespace partita {
namespace {

struct PlanFlags {
  JobOptions job;
  PlanningOptions planning;
  std::string output;
  std::string dump_folder;
  std::string trace_file;
  std::string report_file;
  std::string explain;
  bool json = false;
};

Json ToJson(const PlanResult& result) {
  const Plan& plan = result.plan;
  const std::optional<DeviceManager::Place> place = plan.devices.PlaceOf(0);
  // A rank without a stage only joins the all-reduce of the totals.
  std::map<TrafficKind, int64_t> counts = {{TrafficKind::kAllReduce, 1}};
  if (place) counts = result.prediction.ranks[place->stage].traffic_counts;
  Json collectives;
  for (const TrafficKind kind :
       {TrafficKind::kAllReduce, TrafficKind::kAllGather, TrafficKind::kReduceScatter,
        TrafficKind::kAllToAll, TrafficKind::kSend}) {
    collectives[NameOf(kind)] = counts[kind];
  }
  Json stages = Json::array();
  for (size_t s = 0; s < plan.layouts.size(); ++s) {
    const RankPrediction& rank = result.prediction.ranks[s];
    Json memory;
    for (int kind = 0; kind < kMemoryKinds; ++kind)
      memory[NameOf(static_cast<MemoryKind>(kind))] = rank.memory[kind];
    stages.push_back({{"devices", plan.devices.stages()[s].ranks.size()},
                      {"mesh", plan.devices.stages()[s].mesh.shape()},
                      {"compute_seconds", rank.compute_seconds},
                      {"traffic_seconds", rank.traffic_seconds},
                      {"bubble_seconds", rank.bubble_seconds},
                      {"peak_bytes", rank.peak_bytes},
                      {"memory_bytes", memory}});
  }
  Json baselines = Json::array();
  for (const Baseline& baseline : result.baselines) {
    baselines.push_back({{"strategy", baseline.name},
                         {"microbatches", baseline.microbatches},
                         {"fits", baseline.fits},
                         {"step_seconds", baseline.prediction.step_seconds},
                         {"peak_bytes", baseline.prediction.PeakBytes()}});
  }
  return {{"step_seconds", result.prediction.step_seconds},
          {"peak_bytes", result.prediction.PeakBytes()},
          {"fits", result.fits},
          {"devices", plan.ranks},
          {"stages", plan.layouts.size()},
          {"chunks", plan.chunks()},
          {"microbatches", plan.microbatches},
          {"schedule", NameOf(plan.schedule)},
          {"gap", result.Gap() ? Json(*result.Gap()) : Json()},
          {"search_seconds", result.search_seconds},
          {"collectives", collectives},
          {"stage_details", stages},
          {"baselines", baselines}};
}

void Run(const Ranks& ranks, const PlanFlags& flags) {
  if (!flags.output.empty()) RequireWritable(flags.output);
  if (!flags.trace_file.empty()) RequireWritable(flags.trace_file);
  if (!flags.report_file.empty()) RequireWritable(flags.report_file);
  const Cluster cluster = ChooseCluster(flags.planning);
  const Job job = LoadJob(flags.job, {}, FixedMicrobatches(flags.planning));
  for (const std::string& warning : job.warnings) ranks.Warn(warning);
  const PlanResult result = PlanJob(job, flags.planning, cluster);
  if (!flags.output.empty()) WriteFileAtomically(flags.output, PlanText(job, result.plan));
  if (!flags.dump_folder.empty()) Dump(job, result.plan, cluster, flags.dump_folder);
  if (!flags.trace_file.empty()) WriteSimulatedTrace(job, result.plan, cluster, flags.trace_file);
  const PlanRequest request = MakeRequest(job, flags.planning, cluster);
  if (!flags.report_file.empty())
    WriteFileAtomically(flags.report_file, ReportPage(job, request, result));
  const std::string explanation =
      flags.explain.empty() ? "" : Explain(request, result.plan, flags.explain);
  Json json = ToJson(result);
  if (!explanation.empty()) json["explanation"] = explanation;
  PrintResult(ranks, flags.json, json, Summarize(request, result) + explanation);
}

}  // namespace

Action SetUpPlan(CLI::App& command) {
  auto flags = std::make_shared<PlanFlags>();
  AddJobFlags(command, flags->job);
  AddPlanningFlags(command, flags->planning, flags->job);
  command.add_option("-o,--output", flags->output, "Store the plan in this file");
  command.add_option("--report", flags->report_file,
                     "Draw the plan in this HTML file, which needs no network");
  command.add_option("--dump", flags->dump_folder,
                     "A folder for the graph, the plan and the programs as text");
  command.add_option("--explain", flags->explain,
                     "List the strategies of the operators that match this glob, with their costs");
  AddTraceFlag(command, flags->trace_file, "the predicted step");
  AddJsonFlag(command, flags->json);
  command.footer(
      "Example: partita plan config.json --seq 4096 --batch 128 --precision bf16 --cluster h100 "
      "--devices 64");
  return [flags](const Ranks& ranks) {
    ranks.Together([&] {
      if (ranks.is_first()) Run(ranks, *flags);
    });
    return 0;
  };
}

}  // namespace partita
