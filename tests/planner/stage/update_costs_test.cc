#include "planner/stage/update_costs.h"

#include <gtest/gtest.h>

#include "frontend/load.h"
#include "planner/planner.h"
#include "planner/search/candidate.h"
#include "tests/io/scratch.h"
#include "tests/planner/models.h"

namespace partita {
namespace {

StepGraph StepWith(const Model& model, OptimizerKind optimizer) {
  return MakeStepGraph(model.graph, {.precision = DType::kBFloat16, .optimizer = {optimizer}});
}

double TableSeconds(const PlanRequest& request, const Plan& plan) {
  Resharder resharder(request.cluster, MeshLinks::Of(request.cluster, plan.devices.stages()[0]), 1);
  UpdateCosts costs(request.step, resharder, /*fuse=*/true);
  double seconds = 0;
  for (const auto& [parameter, layouts] : plan.layouts[0].parameters)
    seconds += costs.Seconds(request.step.uses[parameter].update, layouts, DType::kBFloat16);
  return seconds;
}

// The same plan serves both optimizers, so all but their updates cancels.
void ExpectMuonPricedAsSimulated(const std::string& path, double tolerance,
                                 const std::vector<std::pair<int, const char*>>& plans) {
  const Model model = LoadModel(path, {.batch = 512, .sequence = 128});
  const StepGraph with_muon = StepWith(model, OptimizerKind::kMuon);
  const StepGraph with_adamw = StepWith(model, OptimizerKind::kAdamW);
  for (const auto& [devices, strategy] : plans) {
    PlanRequest muon = RequestFor(with_muon, "h100", devices);
    const PlanRequest adamw = RequestFor(with_adamw, "h100", devices);
    muon.options = {.strategy = ParseStrategy(strategy),
                    .microbatches = 1,
                    .recompute = RecomputePolicy::kNone,
                    .memory_limit = int64_t{1} << 42};
    const Plan plan = FindPlan(muon).plan;
    const double simulated =
        Assess(muon, plan).prediction.step_seconds - Assess(adamw, plan).prediction.step_seconds;
    const double tabled = TableSeconds(muon, plan) - TableSeconds(adamw, plan);
    fmt::print("{} on {}: {:.4f} s, and {:.4f} s simulated\n", strategy, devices, tabled,
               simulated);
    EXPECT_NEAR(tabled / simulated, 1, tolerance);
  }
}

TEST(UpdateCosts, PriceWhatMuonAddsAsTheSimulatorDoes) {
  ExpectMuonPricedAsSimulated("configs/models/llama3-8b", 0.15,
                              {{1, "data"},
                               {8, "data"},
                               {8, "grid:tp=8"},
                               {16, "grid:dp=4,tp=4"},
                               {32, "grid:dp=8,tp=2,pp=2,zero=1"},
                               {64, "fsdp"},
                               {512, "fsdp"}});
}

// The tables leave out the float32 tensors that fusion stores between the products, and those weigh
// more beside the products of small matrices.
TEST(UpdateCosts, PriceStacksOfExpertsRoughlyAsTheSimulatorDoes) {
  const Scratch scratch;
  const std::string config = scratch.Write("config.json", R"({"model_type": "qwen3_moe",
      "num_hidden_layers": 4, "hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8,
      "moe_intermediate_size": 768, "vocab_size": 1000})");
  ExpectMuonPricedAsSimulated(config, 0.3,
                              {{1, "data"},
                               {8, "data"},
                               {8, "grid:dp=8,ep=8"},
                               {16, "grid:dp=8,tp=2,ep=4,etp=2,zero=1"},
                               {512, "fsdp"}});
}

}  // namespace
}  // namespace partita
