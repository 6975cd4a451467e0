#include "frontend/passes/masks.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "frontend/model.h"
#include "frontend/passes/constants.h"
#include "frontend/passes/match.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

constexpr int64_t kMaxInspectedElements = int64_t{1} << 22;
constexpr int kMaxDepth = 8;

enum class Pattern : uint8_t { kAllVisible, kCausal, kWindow, kOther };

// A key is visible where `value` equals `visible`.
struct Condition {
  Value value;
  bool visible = true;
};

// What `value` is, apart from broadcasting.
Value Bare(Value value) {
  value = Unexpanded(value);
  const std::optional<Site> reshape = ProducerOf(value, "Reshape");
  if (!reshape || reshape->inputs[0].rank() > value.rank()) return value;
  const Shape inner = reshape->inputs[0].shape();
  const Shape outer = value.shape();
  return std::equal(inner.rbegin(), inner.rend(), outer.rbegin()) ? reshape->inputs[0] : value;
}

void ListConditions(Condition condition, int depth, std::vector<Condition>& all) {
  condition.value = Bare(condition.value);
  const std::optional<Site> site = depth > 0 ? ProducerOf(condition.value) : std::nullopt;
  if (site && site->op == "Not") {
    ListConditions({site->inputs[0], !condition.visible}, depth - 1, all);
  } else if (site && site->op == (condition.visible ? "And" : "Or")) {
    for (const Value& input : site->inputs) {
      ListConditions({input, condition.visible}, depth - 1, all);
    }
  } else {
    all.push_back(condition);
  }
}

void ListTerms(Value bias, int depth, std::vector<Value>& all) {
  bias = Bare(bias);
  const std::optional<Site> sum = depth > 0 ? ProducerOf(bias, "Add") : std::nullopt;
  if (!sum) return all.push_back(bias);
  for (const Value& input : sum->inputs) ListTerms(input, depth - 1, all);
}

// Whether `value` has `extent` elements, all along the axis that is `from_end` from the last.
bool IsVectorAlong(Value value, int from_end, int64_t extent) {
  return IsConstant(value) && value.rank() > from_end && SizeOf(value) == extent &&
         value.dim(-1 - from_end) == extent;
}

// A term of a bias that is 0 where all its conditions hold, and hides the key elsewhere.
struct MaskTerm {
  std::vector<Condition> conditions;
  Value fill;

  Value Built() const {
    Value seen;
    for (const Condition& condition : conditions) {
      const Value part = condition.visible ? condition.value : Unary("Not", condition.value);
      seen = seen ? Binary("And", seen, part) : part;
    }
    return seen ? Where(seen, ScalarLike(fill, 0), fill) : Value();
  }
};

std::optional<MaskTerm> AsMaskTerm(Value term) {
  const std::optional<Site> where = ProducerOf(term, "Where");
  if (!where) return std::nullopt;
  const bool visible = IsScalar(where->inputs[1], 0);
  MaskTerm mask{.fill = where->inputs[visible ? 2 : 1]};
  if (!IsScalar(where->inputs[visible ? 1 : 2], 0) ||
      ScalarOf(mask.fill).value_or(0) > kMaskedScore)
    return std::nullopt;
  ListConditions({where->inputs[0], visible}, kMaxDepth, mask.conditions);
  return mask;
}

// Whether it shows a key only from the start of the query's document on.
bool FollowsDocuments(const Condition& condition) {
  const std::optional<Site> site = ProducerOf(condition.value, "LessOrEqual");
  const std::optional<Site> column = site ? ProducerOf(site->inputs[0], "Reshape") : std::nullopt;
  if (!column || !condition.visible) return false;
  const Value starts = column->inputs[0];
  return starts.tensor().kind == TensorKind::kInput &&
         starts.tensor().name == kDocumentStartsInput && starts.rank() == 2 &&
         site->inputs[0].shape() == Shape{starts.dim(0), 1, starts.dim(1), 1} &&
         IsVectorAlong(site->inputs[1], 0, starts.dim(1)) &&
         site->inputs[1].tensor().value.ToInts() == Ascending(starts.dim(1));
}

class MaskReader {
 public:
  MaskReader(int64_t queries, int64_t keys) : queries_(queries), keys_(keys) {}

  // Whether a query sees a key, if the condition compares their positions. Empty if it does not.
  // With key positions in order, each query sees a run of keys at one end of its row, so a few
  // comparisons for each query settle the whole pattern.
  std::function<bool(int64_t, int64_t)> SightOf(const Condition& condition) const {
    const std::optional<Site> site = ProducerOf(condition.value);
    if (!site || (site->op != "Less" && site->op != "LessOrEqual")) return nullptr;
    const int key_side = IsVectorAlong(site->inputs[0], 0, keys_) ? 0 : 1;
    const Value key_positions = site->inputs[key_side];
    const Value query_positions = site->inputs[1 - key_side];
    if (!IsVectorAlong(key_positions, 0, keys_) || !IsVectorAlong(query_positions, 1, queries_)) {
      return nullptr;
    }
    const std::vector<double> key = key_positions.tensor().value.ToDoubles();
    const std::vector<double> query = query_positions.tensor().value.ToDoubles();
    if (!std::ranges::is_sorted(key)) return nullptr;
    return [=, strict = site->op == "Less"](int64_t i, int64_t j) {
      const double a = key_side == 0 ? key[j] : query[i];
      const double b = key_side == 0 ? query[i] : key[j];
      return (strict ? a < b : a <= b) == condition.visible;
    };
  }

  // The number of keys up to its own that each query sees, if it hides just the earlier ones.
  std::optional<int64_t> WindowOf(const Condition& condition) const {
    const auto sees = SightOf(condition);
    if (!sees) return std::nullopt;
    int64_t window = 0;
    while (window < keys_ && sees(queries_ - 1, keys_ - 1 - window)) ++window;
    for (int64_t i = 0; i < queries_; ++i) {
      if (window == 0 || !sees(i, i) || !sees(i, std::max<int64_t>(i - window + 1, 0)) ||
          (i >= window && sees(i, i - window))) {
        return std::nullopt;
      }
    }
    return window;
  }

  std::optional<Pattern> OfComparison(const Condition& condition) const {
    const auto sees = SightOf(condition);
    if (!sees) return std::nullopt;
    bool all = true;
    bool causal = true;
    for (int64_t i = 0; i < queries_; ++i) {
      all &= sees(i, 0) && sees(i, keys_ - 1);
      causal &= sees(i, 0) && sees(i, std::min(i, keys_ - 1));
      causal &= i + 1 >= keys_ || !sees(i, i + 1);
    }
    return all ? Pattern::kAllVisible : causal ? Pattern::kCausal : Pattern::kOther;
  }

  // The extremes of a constant on and below the diagonal, and above it.
  struct Halves {
    double lower_min = std::numeric_limits<double>::infinity();
    double lower_max = -lower_min;
    double upper_min = lower_min;
    double upper_max = -lower_min;
  };

  std::optional<Halves> HalvesOf(Value value, int64_t most = kMaxInspectedElements) const {
    if (value.rank() < 2 || value.dim(-2) != queries_ || value.dim(-1) != keys_ || keys_ == 1) {
      return std::nullopt;
    }
    const std::optional<Array> array = EvaluateConstant(value, most);
    if (!array) return std::nullopt;
    const std::vector<double> values = array->ToDoubles();
    Halves halves;
    for (int64_t row = 0; row < array->size() / keys_; ++row) {
      for (int64_t j = 0; j < keys_; ++j) {
        const double x = values[row * keys_ + j];
        if (std::isnan(x)) return std::nullopt;
        const bool lower = j <= row % queries_;
        double& low = lower ? halves.lower_min : halves.upper_min;
        double& high = lower ? halves.lower_max : halves.upper_max;
        low = std::min(low, x);
        high = std::max(high, x);
      }
    }
    return halves;
  }

  Pattern PatternOf(const Condition& condition) const {
    if (const std::optional<Pattern> pattern = OfComparison(condition)) return *pattern;
    const std::optional<Halves> halves = HalvesOf(condition.value);
    const double visible = condition.visible;
    if (!halves || halves->lower_min != visible || halves->lower_max != visible ||
        halves->upper_min != halves->upper_max) {
      return Pattern::kOther;
    }
    return halves->upper_min == visible ? Pattern::kAllVisible : Pattern::kCausal;
  }

  // These two give what is left of a term, which may be nothing, and note a causal part. A finite
  // score hides a key only beside one that is visible, so a finite causal part is taken out only
  // if it is all of the bias (`alone`), and no other mask can hide the diagonal.
  Value RestOfConstant(Value term, bool alone, bool& causal) const {
    const std::optional<Halves> halves = HalvesOf(term);
    if (!halves || halves->upper_max > kMaskedScore) return term;
    const bool only_masks = halves->lower_min == 0 && halves->lower_max == 0;
    if (!std::isinf(halves->upper_max) && !(alone && only_masks)) return term;
    causal = true;
    return only_masks ? Value() : term;
  }

  Value RestOf(Value term, bool alone, bool finds_windows, AttentionMask& simpler) const {
    if (IsScalar(term, 0)) return {};
    const std::optional<MaskTerm> mask = AsMaskTerm(term);
    if (!mask) return RestOfConstant(term, alone, simpler.causal);
    const auto& [conditions, fill] = *mask;
    std::vector<Pattern> patterns;
    patterns.reserve(conditions.size());
    for (const Condition& condition : conditions) patterns.push_back(PatternOf(condition));
    const bool is_causal = simpler.causal || std::ranges::count(patterns, Pattern::kCausal) > 0;
    for (size_t i = 0; i < conditions.size() && finds_windows && is_causal; ++i) {
      if (patterns[i] == Pattern::kOther && WindowOf(conditions[i])) patterns[i] = Pattern::kWindow;
    }
    const bool takes_causal = std::isinf(*ScalarOf(fill)) ||
                              (alone && std::ranges::count(patterns, Pattern::kOther) == 0);
    std::vector<Condition> kept;
    for (size_t i = 0; i < conditions.size(); ++i) {
      if (patterns[i] == Pattern::kCausal && takes_causal) {
        simpler.causal = true;
      } else if (patterns[i] == Pattern::kWindow && takes_causal) {
        const int64_t window = *WindowOf(conditions[i]);
        simpler.window = simpler.window > 0 ? std::min(simpler.window, window) : window;
      } else if (patterns[i] != Pattern::kAllVisible) {
        kept.push_back(conditions[i]);
      }
    }
    return kept.size() == conditions.size() ? term : MaskTerm{kept, fill}.Built();
  }

  bool HidesLater(Value bias, int depth) const {
    bias = Bare(bias);
    if (const std::optional<double> fill = ScalarOf(bias)) return *fill <= kMaskedScore;
    if (const std::optional<Halves> halves = HalvesOf(bias, kMaxFoldedElements))
      return halves->upper_max <= kMaskedScore;
    const std::optional<Site> site = depth > 0 ? ProducerOf(bias) : std::nullopt;
    const auto hides = [&](int input) { return HidesLater(site->inputs[input], depth - 1); };
    if (site && site->op == "Add") return hides(0) || hides(1);
    if (!site || site->op != "Where") return false;
    const bool if_true = hides(1);
    const bool if_false = hides(2);
    if (if_true == if_false) return if_true;
    std::vector<Condition> conditions;
    ListConditions({site->inputs[0], /*visible=*/if_false}, kMaxDepth, conditions);
    return std::ranges::any_of(conditions, [&](const Condition& condition) {
      if (OfComparison(condition) == Pattern::kCausal) return true;
      const std::optional<Halves> halves = HalvesOf(condition.value, kMaxFoldedElements);
      return halves && (condition.visible ? halves->upper_max == 0 : halves->upper_min == 1);
    });
  }

 private:
  int64_t queries_;
  int64_t keys_;
};

}  // namespace

std::optional<AttentionMask> SimplifyMask(const AttentionMask& mask, int64_t queries, int64_t keys,
                                          bool finds_windows) {
  if (!mask.bias) return std::nullopt;
  std::vector<Value> terms;
  ListTerms(mask.bias, kMaxDepth, terms);
  const MaskReader reader(queries, keys);
  AttentionMask simpler{mask.causal, Unexpanded(mask.bias), mask.window};
  bool terms_changed = false;
  for (Value& term : terms) {
    const Value rest =
        reader.RestOf(term, terms.size() == 1, finds_windows && queries == keys, simpler);
    terms_changed |= rest.id() != term.id();
    term = rest;
  }
  if (terms_changed) {
    simpler.bias = {};
    for (const Value& term : terms) {
      if (term) simpler.bias = simpler.bias ? simpler.bias + term : term;
    }
  }
  if (simpler.causal == mask.causal && simpler.bias.id() == mask.bias.id()) return std::nullopt;
  return simpler;
}

PlaceMask AsPlaceMask(Value bias, int64_t length) {
  const MaskReader reader(length, length);
  PlaceMask places;
  const auto take = [&](const Condition& condition) {
    if (FollowsDocuments(condition)) return places.has_documents = true;
    if (reader.PatternOf(condition) == Pattern::kCausal) return places.causal = true;
    const std::optional<int64_t> window = reader.WindowOf(condition);
    if (window) places.window = places.window == 0 ? *window : std::min(places.window, *window);
    return window.has_value();
  };
  std::vector<Value> terms;
  ListTerms(bias, kMaxDepth, terms);
  for (Value term : terms) {
    if (std::optional<MaskTerm> mask = AsMaskTerm(term)) {
      if (std::erase_if(mask->conditions, take) > 0) term = mask->Built();
    } else {
      term = reader.RestOfConstant(term, /*alone=*/true, places.causal);
    }
    if (term) places.bias = places.bias ? places.bias + term : term;
  }
  return places;
}

bool HidesLaterKeys(Value bias) {
  return bias.dim(-2) == bias.dim(-1) &&
         MaskReader(bias.dim(-2), bias.dim(-1)).HidesLater(bias, kMaxDepth);
}

bool NeverHidesAll(Value condition, bool visible) {
  if (condition.rank() < 2) return false;
  const int64_t keys = condition.dim(-1);
  const MaskReader reader(condition.dim(-2), keys);
  // A query is in its own document, so only the other conditions can hide its own key.
  std::vector<Condition> others;
  ListConditions({condition, visible}, kMaxDepth, others);
  if (std::erase_if(others, FollowsDocuments) > 0) {
    return std::ranges::all_of(others, [&](const Condition& other) {
      return reader.PatternOf(other) == Pattern::kCausal || reader.WindowOf(other).has_value();
    });
  }
  if (reader.OfComparison({Bare(condition), visible}) == Pattern::kCausal) return true;
  const std::optional<Array> array = EvaluateConstant(condition, kMaxInspectedElements);
  if (!array) return false;
  const std::span<uint8_t> values = array->values<uint8_t>();
  for (int64_t row = 0; row < array->size(); row += keys) {
    if (std::ranges::count(values.subspan(row, keys), visible) == 0) return false;
  }
  return true;
}

}  // namespace partita::frontend
