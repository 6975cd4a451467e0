#include "api/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "api/check/check_branches.h"
#include "api/check/check_comparison.h"
#include "api/data.h"
#include "api/session/agreement.h"
#include "api/session/base_weights.h"
#include "api/session/run_files.h"
#include "frontend/assumed_starts.h"
#include "frontend/lora/adapters.h"
#include "runtime/comm/local_world.h"

namespace partita {
namespace {

constexpr Purpose kStoreEverything{.store_outputs = true, .store_everything = true};

PlanningOptions WithStrategy(StrategyName strategy) { return {.search = {.strategy = strategy}}; }

// Empty if they can be used. A graph may come without the file that holds its weights.
std::string WhyNotOwnWeights(const Model& model) {
  if (!model.weights) return "the model has none";
  try {
    for (const TensorId t : model.graph.TensorsOfKind(TensorKind::kParameter)) {
      const Tensor& tensor = model.graph.tensors[t];
      model.weights(tensor.name, Shard::Whole(tensor.shape));
    }
  } catch (const InputError& error) {
    return fmt::format("the model's cannot be read ({})", error.what());
  }
  return "";
}

// Settles where every configuration's weights come from, and says so.
std::string ChooseWeights(const Ranks& ranks, RunOptions& run) {
  std::string random = fmt::format("random, from seed {}", run.seed);
  if (!run.weights.empty()) return run.weights == kRandomSource ? random : run.weights;
  const std::string why_not = ranks.OnFirst([&] {
    const Job job = LoadJob(run.job);
    return WhyNotOwnWeights(BaseOf(job.model));
  });
  if (why_not.empty()) return "the model's own";
  run.weights = kRandomSource;
  return fmt::format("{}, as {}", random, why_not);
}

// A new adapter's B is zero, which would hide the whole branch and leave A without a gradient.
WeightReader LoadWeightsToCheck(const RunOptions& run, Session& session) {
  Model model = session.job().model;
  WeightReader weights = BaseWeightsOf(model, run.weights, run.seed);
  if (!model.adapters) return weights;
  for (const Adapter& adapter : model.adapters->all)
    model.initializations[adapter.UpName()] = model.initializations[adapter.DownName()];
  weights = WithAdapterWeights(model, std::move(weights), run.seed);
  session.LoadWeights(weights);
  return weights;
}

Dataset InputsOf(const Session& session, const DataFiles& files, uint64_t seed) {
  const Job& job = session.job();
  if (files.paths.empty()) return Dataset::Synthetic(DataFieldsOf(job), job.batch, seed);
  Dataset data = OpenData(files, session);
  if (data.rows() < job.batch) {
    throw SharedError(2, fmt::format("`data` has {} rows, too few for a batch of {}: lower `batch`",
                                     data.rows(), job.batch));
  }
  return data;
}

// `batches` is how many batches of the graph's make one of the job's.
Truth FindTruth(RunOptions run, const DataFiles& files, int batches) {
  run.job.precision = DType::kFloat64;
  run.job.fp8 = false;
  run.planning = WithStrategy({StrategyName::Kind::kData});
  run.planning.search.microbatches = batches;
  run.planning.search.recompute = RecomputePolicy::kNone;
  run.device = {DeviceOptions::Kind::kCpu};
  const std::unique_ptr<World> world = MakeSoloWorld();
  const Ranks alone(*world);
  Session session(alone, run, kStoreEverything);
  const Dataset data = InputsOf(session, files, run.seed);
  const Job& job = session.job();
  const WeightReader weights = LoadWeightsToCheck(run, session);

  Truth truth;
  std::vector<int64_t> rows = Ascending(job.step.batch);
  for (TensorId t = 0; t < std::ssize(job.step.types); ++t) {
    const Tensor& tensor = job.step.tensor(t);
    if (tensor.kind == TensorKind::kParameter) truth.leaves[t] = *session.Parameter(tensor.name);
    if (tensor.kind == TensorKind::kInput) truth.leaves[t] = data.Read(tensor.name, rows);
    if (tensor.kind == TensorKind::kRandomKey)
      truth.leaves[t] = Array::FromInts({3}, {static_cast<int64_t>(run.seed), kRecordedStep, 0});
  }
  truth.recording = RecordStep(session, weights, data);
  if (!std::isfinite(truth.recording.loss + truth.recording.gradient_norm)) {
    throw InputError(
        "{}: even in float64, the loss or its gradient is not finite, so there is no truth to "
        "compare with; give inputs and weights that suit the model, with `data` and `weights`",
        job.model.path);
  }
  return truth;
}

void Judge(const std::vector<Difference>& differences, Verdict& verdict) {
  verdict.compared = differences.size();
  verdict.worst = std::ranges::max(differences, {}, [](const Difference& difference) {
    return difference.error == 0 ? 0 : difference.error / difference.tolerance;
  });
  const auto first = std::ranges::find_if_not(differences, &Difference::passes);
  verdict.first_mismatch = first == differences.end() ? std::nullopt : std::optional(*first);
}

void Judge(const Truth& truth, const Recording& tried, const Tolerances& tolerances,
           Verdict& verdict) {
  const std::vector<Difference> plain = Compare(truth.recording, tried, tolerances);
  Judge(plain, verdict);
  // The errors of FP8 would hide smaller faults, so the truth always follows them.
  if (!tried.step.fp8 && (!verdict.first_mismatch || !HasBranches(truth.recording.step))) return;
  verdict.worst_with_other_branches = std::ranges::max(plain, {}, &Difference::error);
  Judge(Compare(FollowBranches(truth, tried), tried, tolerances), verdict);
}

}  // namespace

std::vector<Configuration> DefaultConfigurations(const RunOptions& run) {
  constexpr uint64_t kRandomPlans = 3;
  const PlanningOptions& given = run.planning;
  std::vector<Configuration> configurations = {
      {given.plan_file.empty() ? ToString(given.search.strategy) : given.plan_file,
       run.job.precision, given, run.device}};
  std::vector<StrategyName> others = {{StrategyName::Kind::kData}, {StrategyName::Kind::kFsdp}};
  for (uint64_t i = 1; i <= kRandomPlans; ++i)
    others.push_back({.kind = StrategyName::Kind::kRandom, .seed = kRandomPlans * run.seed + i});
  for (const StrategyName& strategy : others) {
    PlanningOptions planning = WithStrategy(strategy);
    planning.cluster = given.cluster;
    planning.overlap = given.overlap;
    planning.search.offload = given.search.offload;
    configurations.emplace_back(ToString(strategy), run.job.precision, planning, run.device,
                                /*optional=*/true);
  }
  for (Configuration& configuration : configurations) configuration.fp8 = run.job.fp8;
  return configurations;
}

CheckReport Check(const Ranks& ranks, RunOptions run, const CheckOptions& options) {
  RequireAgreement(ranks, AgreedSettings(Command::kCheck, {.run = run, .check = options}));
  const std::vector<std::string>& files = options.data.paths;
  if (!files.empty()) run = WithShapesOf(options.data, ranks, run);
  run.job.load = WithAssumedStarts(run.job.load);
  CheckReport report{.weights = ChooseWeights(ranks, run),
                     .inputs = files.empty()
                                   ? fmt::format("random, from seed {}", run.seed)
                                   : fmt::format("the first batch of {}", fmt::join(files, ", "))};
  const Ranks quiet(ranks.world());
  // Micro-batches change the result where rows are coupled, so each count has its own truth.
  std::map<int, Truth> truths;
  for (const Configuration& configuration :
       options.configurations.empty() ? DefaultConfigurations(run) : options.configurations) {
    ranks.Say(fmt::format("Checking {}", configuration.name));
    const bool is_first = report.verdicts.empty();
    Verdict& verdict = report.verdicts.emplace_back(configuration.name);
    run.job.precision = configuration.precision;
    run.job.fp8 = configuration.fp8;
    run.planning = configuration.planning;
    run.device = configuration.device;
    std::optional<Session> session;
    try {
      session.emplace(is_first ? ranks : quiet, WithoutDump(run), kStoreEverything);
    } catch (const SharedError& error) {
      if (!configuration.optional || error.status() == 1) throw;
      verdict.skipped = error.what();
      continue;
    }
    std::optional<RunFiles> all;
    if (is_first) {
      all.emplace(*session, run);
      all->ReadsData("`data`", files);
      all->RequireApart();
    }
    const Ranks::Activity activity = ranks.Doing("Comparing with float64");
    const Job& job = session->job();
    const int batches = job.batch / job.step.batch;
    const WeightReader weights = LoadWeightsToCheck(run, *session);
    const Recording tried =
        RecordStep(*session, weights, InputsOf(*session, options.data, run.seed));
    session.reset();
    ranks.Together([&] {
      if (!ranks.is_first()) return;
      if (!truths.contains(batches))
        truths[batches] = FindTruth(WithoutDump(run), options.data, batches);
      Judge(truths[batches], tried, options.tolerances, verdict);
      if (all) all->WriteDump();
    });
    report.passed &= ranks.Largest(verdict.first_mismatch.has_value()) == 0;
  }
  return report;
}

}  // namespace partita
