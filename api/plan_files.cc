#include "api/plan_files.h"

#include "api/report/report.h"
#include "api/trace.h"
#include "io/file.h"
#include "planner/summary.h"

namespace partita {
namespace {

ExplainedPlan PlanAlone(const Ranks& ranks, const JobOptions& options,
                        const PlanningOptions& planning, const PlanOutputs& outputs) {
  const auto& [plan_file, report_file, trace_file, dump_folder, explain] = outputs;
  for (const std::string& path : {plan_file, report_file, trace_file}) {
    if (!path.empty()) RequireWritable(path);
  }
  const Ranks::Activity activity = ranks.Doing("Planning");
  const Cluster cluster = ChooseCluster(planning);
  const Job job = LoadJob(options, {}, FixedMicrobatches(planning));
  for (const std::string& warning : job.warnings) ranks.Warn(warning);
  const PlanResult result = PlanJob(job, planning, cluster);
  const PlanRequest request = MakeRequest(job, planning, cluster);
  if (!plan_file.empty()) WriteFileAtomically(plan_file, PlanText(job, result.plan));
  if (!dump_folder.empty()) Dump(job, result.plan, cluster, dump_folder);
  if (!trace_file.empty()) WriteSimulatedTrace(job, result.plan, cluster, trace_file);
  if (!report_file.empty()) WriteFileAtomically(report_file, ReportPage(job, request, result));
  return {result, Summarize(request, result),
          explain.empty() ? "" : Explain(request, result.plan, explain)};
}

}  // namespace

ExplainedPlan PlanToFiles(const Ranks& ranks, const JobOptions& job,
                          const PlanningOptions& planning, const PlanOutputs& outputs) {
  ExplainedPlan plan;
  ranks.Together([&] {
    if (ranks.is_first()) plan = PlanAlone(ranks, job, planning, outputs);
  });
  return plan;
}

}  // namespace partita
