#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/job.h"
#include "cost_model/operator_cost.h"
#include "planner/pins/pins.h"
#include "planner/planner.h"

namespace partita {

struct PlanningOptions {
  std::string cluster;  // A preset or a file. If empty: the running devices, or else "cpu".
  std::optional<int> devices;
  std::optional<double> network_gbit;
  bool overlap = true;
  SearchOptions search;
  std::string pins_file;
  PinRules pins;          // Used if there is no file.
  std::string plan_file;  // A stored plan, in place of a search.
};

// The cluster that the options name, or else `running`, with the options applied.
Cluster ChooseCluster(const PlanningOptions& options,
                      const std::optional<Cluster>& running = std::nullopt);

// For LoadJob: the micro-batch count that the options or their stored plan fix.
std::optional<int> FixedMicrobatches(const PlanningOptions& options);

// The job must outlive the request. `notices` gains what a user should hear of the pins' file.
PlanRequest MakeRequest(const Job& job, const PlanningOptions& options, const Cluster& cluster,
                        std::vector<std::string>* notices = nullptr);

// A request with all that the options' files say, each read once. The job must outlive it.
struct PlanningTask {
  PlanningTask(const Job& job, const PlanningOptions& options, const Cluster& cluster);

  // Searches, or prices the stored plan. Where nothing fits, NoPlanFits says what would.
  PlanResult Solve() const;

  const Job& job;
  std::vector<std::string> notices;
  PlanRequest request;
  std::optional<Plan> stored;
};

// Searches, or reads the stored plan. Needs no MPI, GPU or weights.
PlanResult PlanJob(const Job& job, const PlanningOptions& options, const Cluster& cluster);

// For people: the step's time and memory, each stage, and the baselines.
std::string SummaryOf(const Job& job, const PlanningOptions& options, const Cluster& cluster,
                      const PlanResult& result);

// Every strategy of the operator with this name on all of the cluster's devices, the cheapest
// first.
std::vector<StrategyCost> StrategiesOf(const Job& job, const std::string& name,
                                       const Cluster& cluster);

// In the stored format, and back.
std::string PlanText(const Job& job, const Plan& plan);
Plan ReadPlanText(const Job& job, const std::string& text, const std::string& source, int ranks);

// Lowers the programs of all ranks, or on a large cluster of each stage's first, and has the
// simulator prove them free of deadlock.
std::vector<Program> ProvenPrograms(const Job& job, const Plan& plan, const Cluster& cluster);

// Writes the graph, the plan and those programs into a folder, as text.
void Dump(const Job& job, const Plan& plan, const Cluster& cluster, const std::string& folder);

}  // namespace partita
