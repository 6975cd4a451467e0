#pragma once

#include <optional>
#include <string>

#include "api/planning.h"
#include "api/ranks.h"
#include "planner/explain/experts.h"

namespace partita {

// What to make of a plan. Each may be empty.
struct PlanOutputs {
  std::string plan_file;
  std::string report_file;
  std::string trace_file;
  std::string dump_folder;
  std::string explain;  // A glob of operators whose strategies are to be listed.
};

struct ExplainedPlan {
  PlanResult result;
  std::string summary;
  std::string explanation;
  std::optional<ExpertFacts> experts;
};

// Loads the job, plans it and writes the files, having first seen that it can. The result is on the
// first rank, which does it all.
ExplainedPlan PlanToFiles(const Ranks& ranks, const JobOptions& options,
                          const PlanningOptions& planning, const PlanOutputs& outputs);

}  // namespace partita
