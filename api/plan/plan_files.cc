#include "api/plan_files.h"

#include "api/plan/stored_choices.h"
#include "api/report/report.h"
#include "api/session/run_files.h"
#include "api/session/trace.h"
#include "io/file.h"
#include "planner/explain/summary.h"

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
  RunFiles files(job.model, planning);
  files.Writes("-o", plan_file);
  files.Writes("--report", report_file);
  files.Writes("--trace", trace_file);
  files.WritesDump(dump_folder, cluster.devices);
  files.RequireApart();
  for (const std::string& warning : job.warnings) ranks.Warn(warning);
  const PlanResult result = PlanJob(job, planning, cluster);
  for (const std::string& notice : CarryOverNotices(job, planning, cluster.devices))
    ranks.Warn(notice);
  const PlanRequest request = MakeRequest(job, planning, cluster);
  // All that may still refuse the command comes before the first file.
  ExplainedPlan explained{result, Summarize(request, result),
                          explain.empty() ? "" : Explain(request, result.plan, explain)};
  PendingDump(dump_folder, job, result.plan, cluster).Write();
  if (!trace_file.empty()) WriteSimulatedTrace(job, result.plan, cluster, trace_file);
  if (!report_file.empty()) WriteFileAtomically(report_file, ReportPage(job, request, result));
  if (!plan_file.empty()) WriteFileAtomically(plan_file, PlanText(job, result.plan));
  return explained;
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
