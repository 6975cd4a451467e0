#include "api/plan/stored_choices.h"

#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "api/plan/first_release.h"
#include "frontend/load.h"
#include "io/file.h"
#include "ops_info/step/balance.h"
#include "ops_info/step/strategy.h"
#include "planner/adapt_plan.h"
#include "program/plan/plan_check.h"
#include "program/plan/plan_file.h"

namespace partita {
namespace {

// Gives `read(job)`, or else `carry(read(first), first)` for the first release's job.
template <typename Read, typename Carry>
auto ReadOrCarry(const Job& job, const std::string& path, std::optional<int> microbatches,
                 std::vector<std::string>* notices, const Read& read, const Carry& carry) {
  std::string refusal;
  try {
    return read(job);
  } catch (const InputError& error) {
    refusal = error.what();
  }
  Job first;
  try {
    first = LoadJob(AsFirstRelease(job.options), {.training = job.step.training}, microbatches);
  } catch (const InputError&) {
    throw InputError("{}", refusal);  // That release stored nothing for such a job.
  }
  try {
    auto carried = carry(read(first), first);
    if (notices != nullptr) {
      notices->push_back(fmt::format(
          "{}: is for the graph that the first release made of this model, so it is carried over "
          "by name to the graph as it is now",
          path));
    }
    return carried;
  } catch (const InputError& error) {
    if (refusal == error.what()) throw;
    throw InputError("{}. Nor does it fit the first release's graph: {}", refusal, error.what());
  }
}

// Cuts go by the inputs' dimensions, so they mean nothing for another shape or weight. But an input
// that only follows the first, as attention's mask does, needs none.
std::optional<Cuts> CarryCuts(const Cuts& cuts, const StepGraph& from, OperatorId old,
                              const StepGraph& to, OperatorId op) {
  const std::vector<TensorId>& before = from.operators[old].inputs;
  const std::vector<TensorId>& now = to.operators[op].inputs;
  Cuts carried(now.size());
  for (int i = 0; i < std::ssize(now); ++i) {
    const bool had_it = i < std::ssize(before);
    const bool was_weight = had_it && from.IsParameter(before[i]);
    if (had_it && from.tensor(before[i]).shape == to.tensor(now[i]).shape &&
        (!was_weight || from.tensor(before[i]).name == to.tensor(now[i]).name)) {
      carried[i] = cuts[i];
    } else if (i == 0 || was_weight || !FollowsFirstInput(to.KindOf(op), i)) {
      return std::nullopt;
    }
  }
  return carried;
}

// A new operator runs where the one before it does.
Pins CarryPins(const Pins& pins, const StepGraph& from, const StepGraph& to) {
  std::map<std::string_view, OperatorId> old_operators;
  for (OperatorId op = 0; op < std::ssize(from.operators); ++op)
    old_operators[from.operators[op].name] = op;
  Pins carried{.default_ranks = pins.default_ranks, .source = pins.source};
  OperatorId old = 0;
  for (OperatorId op = 0; op < std::ssize(to.operators); ++op) {
    const auto known = old_operators.find(to.operators[op].name);
    if (known != old_operators.end()) old = known->second;
    if (pins.ranks.contains(old)) carried.ranks[op] = pins.ranks.at(old);
    if (known == old_operators.end() || !pins.cuts.contains(old)) continue;
    if (auto cuts = CarryCuts(pins.cuts.at(old), from, old, to, op))
      carried.cuts[op] = *std::move(cuts);
  }
  return carried;
}

}  // namespace

Plan StoredPlan(const Job& job, const std::string& path, int ranks,
                std::vector<std::string>* notices) {
  const std::string text = ReadTextFile(path, kMostPlanBytes);
  const int microbatches = StoredMicrobatches(text, path);
  if (!job.step.training) {
    const Job training = LoadJob(job.options, {}, microbatches);
    return AdaptPlan(StoredPlan(training, path, ranks, notices), training.step, job.step);
  }
  const auto carry = [&](const Plan& plan, const Job& planned) {
    Plan carried = MigratePlan(plan, planned.step, job.step);
    CheckPlan(job.step, carried);
    return carried;
  };
  const auto carried_from = [&](const JobOptions& twin) {
    const Job planned = LoadJob(twin, {}, microbatches);
    return carry(StoredPlan(planned, path, ranks, notices), planned);
  };
  // A balancing loss adds a few small operators to each routed layer.
  if (!job.step.routers.empty()) {
    const RouterTotals& router = job.step.routers[0];
    const bool had_loss = StoredWithScope(text, path, ImbalanceScope(router));
    JobOptions twin = job.options;
    twin.balance_loss = had_loss ? 1 : 0;
    if (had_loss != (router.imbalance != kNone)) return carried_from(twin);
  }
  // Documents change how some models look up their positions, and the data decides on them.
  JobOptions twin = job.options;
  twin.model.documents = StoredWithInput(text, path, kDocumentStartsInput);
  if (twin.model.documents != job.options.model.documents &&
      twin.model.documents != TakesDocuments(job.step.graph)) {
    return carried_from(twin);
  }
  return ReadOrCarry(
      job, path, microbatches, notices,
      [&](const Job& subject) { return ReadPlanText(subject, text, path, ranks); }, carry);
}

Pins PinsOf(const Job& job, const PlanningOptions& options, int ranks,
            std::vector<std::string>* notices) {
  const std::string& path = options.pins_file;
  if (path.empty()) return ResolvePins(options.pins, job.step, ranks);
  const PinRules rules = ParsePins(ReadTextFile(path, kMostSettingsBytes), path);
  return ReadOrCarry(
      job, path, options.search.microbatches, notices,
      [&](const Job& subject) { return ResolvePins(rules, subject.step, ranks); },
      [&](const Pins& pins, const Job& first) { return CarryPins(pins, first.step, job.step); });
}

}  // namespace partita
