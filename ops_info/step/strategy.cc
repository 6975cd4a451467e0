#include "ops_info/step/strategy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <regex>

#include "graph/error.h"
#include "ops_info/step/key_pairing.h"

namespace partita {
namespace {

MeshStrategy Arrange(const std::vector<int64_t>& factor_cuts, int ranks) {
  std::vector<int> shape;
  Layout strategy;
  if (const int repeats = ranks / NumElements(factor_cuts); repeats > 1) shape.push_back(repeats);
  for (int f = 0; f < std::ssize(factor_cuts); ++f) {
    if (factor_cuts[f] == 1) continue;
    if (shape.size() == kMaxAxes) throw InputError("a strategy may use at most {} axes", kMaxAxes);
    strategy = strategy.With(shape.size(), f);
    shape.push_back(factor_cuts[f]);
  }
  return {Mesh(shape), strategy};
}

// Shares a dimension's cut among its factors, outermost first. The last takes what is left, evenly
// or not.
std::vector<int64_t> Share(int64_t cut, const std::vector<int64_t>& extents) {
  std::vector<int64_t> shares;
  for (size_t i = 0; i < extents.size(); ++i) {
    const bool takes_all = i + 1 == extents.size() || cut <= extents[i];
    shares.push_back(takes_all ? cut : std::gcd(cut, extents[i]));
    cut /= shares.back();
  }
  return shares;
}

class CutResolver {
 public:
  CutResolver(const OperatorKind& kind, std::optional<int> ranks)
      : kind_(kind), ranks_(ranks), cuts_(kind.factors().size(), 1), set_by_(cuts_.size()) {}

  void Take(int input, int dim, int64_t cut) {
    const std::string place = fmt::format("dimension {} of input {}", dim, input);
    if (cut < 1) throw InputError("{} has a cut of {}, but a cut is at least 1", place, cut);
    const NodeFactors& factors = kind_.factors();
    std::vector<int> in_dim;
    std::vector<int64_t> extents;
    const auto& own = kind_.InputType(input).factors;
    for (int t = 0; t < std::ssize(own); ++t) {
      const auto found = std::ranges::find(factors.inputs[input], t);
      if (own[t].dim != dim || found == factors.inputs[input].end()) continue;
      in_dim.push_back(found - factors.inputs[input].begin());
      extents.push_back(own[t].extent);
    }
    if (in_dim.empty() && cut > 1) {
      const bool is_one = std::ranges::count(own, dim, &FactoredType::Factor::dim) == 0;
      throw InputError("{} cannot be cut: {}", place,
                       is_one ? "its extent is 1" : kind_.node().op + " needs it whole");
    }
    const std::vector<int64_t> shares = Share(cut, extents);
    for (size_t i = 0; i < in_dim.size(); ++i) {
      const int f = in_dim[i];
      // Queries see all the keys, so it is as true to call those whole.
      if (cut == 1 && (input == 1 || input == 2) && f == PairedSequenceOf(kind_, 0)) continue;
      if (!set_by_[f].empty() && cuts_[f] != shares[i]) {
        const bool reduced = factors.outputs[0][f] == kNone;
        throw InputError("{} and {} are one {} factor, '{}', but are cut into {} and {}",
                         set_by_[f], place, reduced ? "reduced" : "free", factors.names[f],
                         cuts_[f], shares[i]);
      }
      cuts_[f] = shares[i];
      set_by_[f] = place;
    }
  }

  MeshStrategy Finish() {
    PairTokensWithExperts();
    const double pieces = std::accumulate(cuts_.begin(), cuts_.end(), 1.0, std::multiplies());
    if (pieces > std::numeric_limits<int>::max() ||
        (ranks_ && *ranks_ % static_cast<int>(pieces) != 0)) {
      throw InputError("its {} pieces cannot be dealt evenly to the ranks", pieces);
    }
    return Arrange(cuts_, ranks_.value_or(pieces));
  }

 private:
  // Cuts of both tokens and experts share their ranks as far as they can, so the tokens travel.
  void PairTokensWithExperts() {
    const auto experts = std::ranges::find(kind_.roles, Role::kExperts) - kind_.roles.begin();
    for (int f = 0; f < std::ssize(cuts_); ++f) {
      const int tokens = kind_.TokenFactorOf(f);
      if (tokens == kNone) continue;
      cuts_[f] = std::gcd(cuts_[tokens], cuts_[experts]);
      cuts_[tokens] /= cuts_[f];
      cuts_[experts] /= cuts_[f];
    }
  }

  const OperatorKind& kind_;
  const std::optional<int> ranks_;
  std::vector<int64_t> cuts_;
  std::vector<std::string> set_by_;
};

}  // namespace

std::vector<Layout> CombineUses(const std::vector<std::vector<int>>& uses) {
  std::vector<Layout> layouts(1);
  for (int axis = 0; axis < std::ssize(uses); ++axis) {
    std::vector<Layout> longer;
    for (const Layout layout : layouts) {
      for (const int use : uses[axis]) longer.push_back(layout.With(axis, use));
    }
    layouts = std::move(longer);
  }
  return layouts;
}

Cuts ParseCuts(const std::string& text) {
  constexpr size_t kLongest = 1000;
  const std::string compact = std::regex_replace(text.substr(0, kLongest), std::regex(R"(\s)"), "");
  const std::string group = R"(\((\d{1,9}(,\d{1,9})*,?)?\))";
  if (text.size() > kLongest ||
      !std::regex_match(compact, std::regex(fmt::format("{0}(,{0})*", group)))) {
    throw InputError("'{}' is not a strategy: write the cuts of each input, as in (2,1),(1,4)",
                     text.substr(0, kLongest));
  }
  Cuts cuts;
  for (size_t i = 0; i < compact.size(); ++i) {
    if (compact[i] == '(') cuts.emplace_back();
    if (std::isdigit(compact[i]) && !std::isdigit(compact[i - 1])) {
      cuts.back().push_back(std::stoll(compact.substr(i)));
    }
  }
  return cuts;
}

std::string ToString(const Cuts& cuts) {
  std::vector<std::string> inputs;
  for (const auto& input : cuts) inputs.push_back(fmt::format("({})", fmt::join(input, ",")));
  return fmt::format("{}", fmt::join(inputs, ","));
}

Cuts CutsOfInputs(const OperatorKind& kind, Layout strategy, const Mesh& mesh) {
  Cuts cuts;
  for (int i = 0; i < std::ssize(kind.node().inputs); ++i) {
    const FactoredType& type = kind.InputType(i);
    const Layout layout = kind.factors().InputLayout(strategy, i);
    cuts.emplace_back(type.rank, 1);
    for (int f = 0; f < std::ssize(type.factors); ++f) {
      cuts.back()[type.factors[f].dim] *= CutsOf(layout, f, mesh);
    }
  }
  return cuts;
}

bool FollowsFirstInput(const OperatorKind& kind, int input) {
  const NodeFactors& factors = kind.factors();
  for (int f = 0; f < factors.size(); ++f) {
    if (factors.inputs[input][f] != kNone && factors.inputs[0][f] == kNone) return false;
  }
  return true;
}

MeshStrategy ResolveCuts(const OperatorKind& kind, const Cuts& cuts, std::optional<int> ranks) {
  if (cuts.size() != kind.node().inputs.size()) {
    throw InputError("{} has {} inputs, but the strategy has cuts for {}", kind.node().op,
                     kind.node().inputs.size(), cuts.size());
  }
  CutResolver resolver(kind, ranks);
  for (int i = 0; i < std::ssize(cuts); ++i) {
    if (cuts[i].empty() && i > 0 && FollowsFirstInput(kind, i)) continue;
    if (std::ssize(cuts[i]) != kind.InputType(i).rank) {
      throw InputError("input {} has rank {}, but the strategy has {} cuts for it", i,
                       kind.InputType(i).rank, cuts[i].size());
    }
    for (int d = 0; d < std::ssize(cuts[i]); ++d) resolver.Take(i, d, cuts[i][d]);
  }
  return resolver.Finish();
}

std::vector<MeshStrategy> ListStrategies(const OperatorKind& kind, int ranks) {
  std::vector<std::vector<int64_t>> choices(1);
  for (const int64_t extent : kind.factors().extents) {
    std::vector<std::vector<int64_t>> longer;
    for (const std::vector<int64_t>& choice : choices) {
      const int64_t left = ranks / NumElements(choice);
      for (int64_t cut = 1; cut <= std::min(left, extent); ++cut) {
        if (left % cut == 0) longer.emplace_back(choice).push_back(cut);
      }
    }
    choices = std::move(longer);
  }
  std::vector<MeshStrategy> strategies;
  for (const auto& choice : choices) {
    if (std::ranges::count_if(choice, [](int64_t cut) { return cut > 1; }) < kMaxAxes) {
      strategies.push_back(Arrange(choice, ranks));
    }
  }
  return strategies;
}

}  // namespace partita
