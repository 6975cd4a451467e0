#include "planner/pins/pins.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "io/glob.h"
#include "proto/pins.pb.h"
#include "proto/text_format.h"

namespace partita {
namespace {

constexpr uint32_t kPinsVersion = 1;

class Resolver {
 public:
  Resolver(const StepGraph& step, int ranks) : step_(step), ranks_(ranks) {}

  // Stages cannot share ranks, so two sets of ranks must be equal or apart.
  std::vector<int> Group(std::vector<int> ranks, const std::string& name) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    if (ranks.empty() || !groups_.insert(ranks).second) return ranks;
    for (const int rank : ranks) {
      if (rank < 0 || rank >= ranks_)
        throw InputError("{} names rank {}, but the ranks are 0 to {}", name, rank, ranks_ - 1);
      const auto [owner, is_new] = owner_of_rank_.try_emplace(rank, group_names_.size());
      if (!is_new) {
        throw InputError(
            "{} and {} contradict each other: they share rank {}, but not all their ranks",
            group_names_[owner->second], name, rank);
      }
    }
    group_names_.push_back(name);
    return ranks;
  }

  void Add(const PinRule& rule, size_t number) {
    if (rule.patterns.empty() || (rule.ranks.empty() && rule.strategy.empty())) {
      throw InputError("a pin needs 'match', and 'ranks' or 'strategy', but pin {} lacks one",
                       number);
    }
    const std::vector<int> ranks = Group(rule.ranks, fmt::format("'{}'", rule.patterns[0]));
    const Cuts cuts = rule.strategy.empty() ? Cuts() : ParseCuts(rule.strategy);
    for (const std::string& pattern : rule.patterns) {
      for (const OperatorId op : OperatorsMatching(pattern, step_)) {
        if (!ranks.empty()) Set(op, ranks, pattern, pins_.ranks, placed_by_);
        if (!rule.strategy.empty()) Set(op, Completed(cuts, op), pattern, pins_.cuts, cut_by_);
      }
    }
  }

  Pins Finish(const std::vector<int>& default_ranks) {
    pins_.default_ranks = Group(default_ranks, "default_ranks");
    for (const auto& [op, cuts] : pins_.cuts) {
      const std::vector<int>& ranks =
          pins_.ranks.contains(op) ? pins_.ranks[op] : pins_.default_ranks;
      try {
        const MeshStrategy resolved =
            ResolveCuts(step_.KindOf(op), cuts,
                        ranks.empty() ? std::nullopt : std::optional<int>(ranks.size()));
        if (resolved.device_matrix.size() > ranks_)
          throw InputError("it needs {} ranks", resolved.device_matrix.size());
      } catch (const InputError& error) {
        throw InputError("'{}' gives {} the strategy {}, but {}", cut_by_[op],
                         step_.operators[op].name, ToString(cuts), error.what());
      }
    }
    return pins_;
  }

 private:
  // Positions and documents come as data or constants, whose form depends on the job's data. One
  // pin serves for all such forms.
  Cuts Completed(Cuts cuts, OperatorId op) const {
    const std::vector<TensorId>& inputs = step_.operators[op].inputs;
    const OperatorKind& kind = step_.KindOf(op);
    for (int i = 1; i < std::ssize(inputs) && i <= std::ssize(cuts); ++i) {
      if (!step_.IsFree(inputs[i]) || !FollowsFirstInput(kind, i)) continue;
      if (i == std::ssize(cuts)) cuts.emplace_back();
      if (std::ssize(cuts[i]) != kind.InputType(i).rank) cuts[i].clear();
    }
    return cuts;
  }

  template <typename T>
  void Set(OperatorId op, const T& value, const std::string& pattern,
           std::map<OperatorId, T>& values, std::map<OperatorId, std::string>& patterns) {
    if (values.try_emplace(op, value).first->second != value) {
      throw InputError("'{}' and '{}' contradict each other: both match {}", patterns[op], pattern,
                       step_.operators[op].name);
    }
    patterns.try_emplace(op, pattern);
  }

  const StepGraph& step_;
  const int ranks_;
  Pins pins_;
  std::map<OperatorId, std::string> placed_by_;
  std::map<OperatorId, std::string> cut_by_;
  std::set<std::vector<int>> groups_;
  std::vector<std::string> group_names_;
  std::map<int, size_t> owner_of_rank_;  // An index into those names.
};

}  // namespace

std::vector<OperatorId> OperatorsMatching(const std::string& pattern, const StepGraph& step) {
  std::vector<OperatorId> matched;
  for (OperatorId id = 0; id < std::ssize(step.operators); ++id) {
    const Operator& op = step.operators[id];
    const bool by_parameter = std::ranges::any_of(op.inputs, [&](TensorId t) {
      return step.IsParameter(t) && MatchesGlob(pattern, step.tensor(t).name);
    });
    if (by_parameter || MatchesGlob(pattern, op.name)) matched.push_back(id);
  }
  if (matched.empty()) {
    throw InputError(
        "'{}' matches no operator or parameter; `partita inspect` with `operators` lists their "
        "names",
        pattern);
  }
  return matched;
}

PinRules ParsePins(const std::string& text, const std::string& source) {
  proto::Pins stored;
  const std::string error = ParseStored(text, kPinsVersion, stored);
  if (!error.empty()) throw InputError("{}: {}", source, error);
  PinRules rules{source, {}, {stored.default_ranks().begin(), stored.default_ranks().end()}};
  for (const proto::Pin& pin : stored.pin()) {
    rules.rules.push_back({{pin.match().begin(), pin.match().end()},
                           {pin.ranks().begin(), pin.ranks().end()},
                           pin.strategy()});
  }
  return rules;
}

Pins ResolvePins(const PinRules& rules, const StepGraph& step, int ranks) {
  try {
    Resolver resolver(step, ranks);
    for (size_t i = 0; i < rules.rules.size(); ++i) resolver.Add(rules.rules[i], i + 1);
    Pins pins = resolver.Finish(rules.default_ranks);
    pins.source = rules.source;
    return pins;
  } catch (const InputError& error) {
    throw InputError("{}: {}", rules.source, error.what());
  }
}

}  // namespace partita
