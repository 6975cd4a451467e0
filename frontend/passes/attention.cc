#include <algorithm>
#include <cmath>

#include "frontend/passes/masks.h"
#include "frontend/passes/rules.h"
#include "ops_info/ops/equation.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

constexpr int kMaxDepth = 8;

// Between the two products, every tensor is [leading dimensions..., queries, keys].
Shape LeadingOf(Value scores) {
  Shape shape = scores.shape();
  shape.resize(shape.size() - 2);
  return shape;
}

bool RegroupsLeading(const Site& site) {
  if (site.op != "Reshape") return false;
  const Value from = site.inputs[0];
  const Value to = site.outputs[0];
  return from.rank() >= 2 && from.dim(-1) == to.dim(-1) && from.dim(-2) == to.dim(-2);
}

// One operand of a product, with its letters in the order [leading..., positions, width].
struct Operand {
  Value value;
  std::string letters;
  std::string order;
  Shape leading;

  // Shared by the whole batch, it is a layer's weight rather than a sequence.
  bool SpansBatch() const {
    return leading.empty() || leading[0] == 1 || HasLetter(letters, order[0]);
  }

  Value AsBatchSequenceHeadsWidth(int64_t batch, int64_t heads) const {
    std::vector<int64_t> permutation;
    Shape stored;
    for (const char letter : order) {
      const bool present = HasLetter(letters, letter);
      if (present) permutation.push_back(letters.find(letter));
      stored.push_back(present ? value.dim(permutation.back()) : 1);
    }
    Shape full = stored;
    std::ranges::copy(leading, full.begin());
    const Value expanded = Expand(Reshape(Transpose(value, permutation), stored), full);
    return Transpose(Reshape(expanded, {batch, heads, full.end()[-2], full.back()}), {0, 2, 1, 3});
  }
};

// What goes into the softmax: scale * query . key + the biases.
struct Scores {
  struct Bias {
    Value value;
    Shape leading;
    double scale = 1;
    // For a Where, `value` is its condition, and `fill` stands where that is not `visible`.
    Value fill;
    bool visible = true;
  };

  Operand query;
  Operand key;
  double scale = 1;
  std::vector<Bias> biases;
};

std::optional<Scores> MatchProduct(const Site& site, double scale) {
  const Equation equation = ParseEquation(site.attributes.String("equation"));
  const std::string leading = equation.output.substr(0, equation.output.size() - 2);
  const char query = equation.output.end()[-2];
  const char key = equation.output.back();
  const int q = HasLetter(equation.inputs[0], query) ? 0 : 1;
  std::string width = equation.inputs[q];
  std::erase_if(width, [&](char letter) { return HasLetter(equation.output, letter); });
  if (width.size() != 1 || HasLetter(equation.inputs[q], key) ||
      HasLetter(equation.inputs[1 - q], query)) {
    return std::nullopt;
  }
  const Shape extents = LeadingOf(site.outputs[0]);
  return Scores{{site.inputs[q], equation.inputs[q], leading + query + width, extents},
                {site.inputs[1 - q], equation.inputs[1 - q], leading + key + width, extents},
                scale};
}

// Whether setting hidden scores to `fill` is as good as adding it to them. For a finite one that
// takes a visible key in each row, which a mask on the keys alone lacks only for an empty sequence.
bool FillActsAsBias(Value condition, bool visible, double fill) {
  if (!(fill <= kMaskedScore)) return false;
  return std::isinf(fill) || condition.rank() < 2 || condition.dim(-2) == 1 ||
         NeverHidesAll(condition, visible);
}

// Matches `scale` * `value`.
std::optional<Scores> MatchScores(Value value, double scale, int depth) {
  const std::optional<Site> site = ProducerOf(value);
  if (!site || depth == 0) return std::nullopt;
  if (site->op == "MatMul") return MatchProduct(*site, scale);
  if (RegroupsLeading(*site)) return MatchScores(site->inputs[0], scale, depth - 1);
  if (const std::optional<Scaled> scaled = OuterScale(value); scaled && scaled->factor > 0) {
    return MatchScores(scaled->base, scale * scaled->factor, depth - 1);
  }
  if (site->op != "Add" && site->op != "Where") return std::nullopt;
  const int first = site->op == "Add" ? 0 : 1;
  for (int i = 0; i < 2; ++i) {
    const Value inner = site->inputs[first + i];
    const Value other = site->inputs[first + 1 - i];
    if (inner.shape() != value.shape()) continue;
    std::optional<Scores> scores = MatchScores(inner, scale, depth - 1);
    if (!scores) continue;
    if (site->op == "Add") {
      scores->biases.push_back({other, LeadingOf(value), scale});
    } else if (FillActsAsBias(site->inputs[0], i == 0, ScalarOf(other).value_or(0) * scale)) {
      scores->biases.push_back({site->inputs[0], LeadingOf(value), scale, other, i == 0});
    } else {
      continue;
    }
    return scores;
  }
  return std::nullopt;
}

Value BuildBias(const Scores::Bias& bias, int64_t batch, int64_t heads) {
  Value term = bias.value;
  if (bias.fill) {
    const Value zero = ScalarLike(bias.fill, 0);
    term = bias.visible ? Where(term, zero, bias.fill) : Where(term, bias.fill, zero);
  }
  term = WithRank(term * bias.scale, bias.leading.size() + 2);
  Shape full = term.shape();
  std::ranges::copy(bias.leading, full.begin());
  return Reshape(Expand(term, full), {batch, heads, term.dim(-2), term.dim(-1)});
}

// The p of Where(IsNaN(p), 0, p), with which exporters zero the rows that see no key.
Value Guarded(const Site& site) {
  if (site.op != "Where" || !IsScalar(site.inputs[1], 0)) return {};
  const std::optional<Site> test = ProducerOf(site.inputs[0], "IsNaN");
  return test && test->inputs[0].id() == site.inputs[2].id() ? site.inputs[2] : Value();
}

// Walks from the second product back to the softmax's input, noting any dropout.
Value MatchProbabilities(Value value, AttentionOptions& options) {
  for (int depth = 0; depth < kMaxDepth; ++depth) {
    const std::optional<Site> site = ProducerOf(value);
    if (!site) return {};
    if (site->op == "Softmax") {
      return site->attributes.Int("axis") == value.rank() - 1 ? site->inputs[0] : Value();
    }
    if (site->op == "Dropout" && options.dropout == 0) {
      options.dropout = site->attributes.Float("rate");
      options.dropout_stream = site->attributes.Int("stream");
      value = site->inputs[0];
    } else {
      value = RegroupsLeading(*site) ? site->inputs[0] : Guarded(*site);
      if (!value) return {};
    }
  }
  return {};
}

// Softmax does not change when each row's maximum is subtracted first.
Value Unshifted(Value logits) {
  const std::optional<Site> shift = ProducerOf(logits, "Sub");
  const std::optional<Site> top = shift ? ProducerOf(shift->inputs[1], "ReduceMax") : std::nullopt;
  const bool matches = top && top->inputs[0].id() == shift->inputs[0].id() &&
                       top->attributes.Ints("axes") == Shape{logits.rank() - 1};
  return matches ? shift->inputs[0] : logits;
}

// `p` is the operand of the second product that holds the probabilities.
Replacement Fuse(const Site& site, int p) {
  const Value probabilities = site.inputs[p];
  if (probabilities.rank() < 2) return {};
  AttentionOptions options;
  const Value logits = MatchProbabilities(probabilities, options);
  if (!logits || logits.rank() < 3) return {};
  const std::optional<Scores> scores = MatchScores(Unshifted(logits), 1, kMaxDepth);
  if (!scores) return {};

  const Equation equation = ParseEquation(site.attributes.String("equation"));
  const std::string& letters = equation.inputs[p];
  const std::string leading = letters.substr(0, letters.size() - 2);
  const char query = letters.end()[-2];
  const char key = letters.back();
  std::string width = equation.output;
  std::erase_if(width, [&](char letter) { return HasLetter(letters, letter); });
  const Operand value{site.inputs[1 - p], equation.inputs[1 - p], leading + key + width,
                      LeadingOf(probabilities)};
  if (width.size() != 1 || equation.output.size() != letters.size() ||
      HasLetter(equation.output, key) || HasLetter(value.letters, query) || !value.SpansBatch() ||
      !scores->key.SpansBatch()) {
    return {};
  }

  // Any division of the leading dimensions into batch and heads is right. The model's own is best.
  Shape grouping = LeadingOf(logits);
  for (const Scores::Bias& bias : scores->biases) {
    if (grouping.size() == 1 && bias.leading.size() == 2) grouping = bias.leading;
  }
  const int64_t batch = grouping[0];
  const int64_t heads = NumElements(grouping) / batch;
  options.scale = scores->scale;
  for (const Scores::Bias& bias : scores->biases) {
    const Value term = BuildBias(bias, batch, heads);
    options.bias = options.bias ? options.bias + term : term;
  }
  const Value q = scores->query.AsBatchSequenceHeadsWidth(batch, heads);
  const Value k = scores->key.AsBatchSequenceHeadsWidth(batch, heads);
  const Value attended = Attention(q, k, value.AsBatchSequenceHeadsWidth(batch, heads), options);

  Shape shape = probabilities.shape();
  shape.back() = attended.dim(-1);
  const std::string order = leading + query + width;
  std::vector<int64_t> permutation;
  for (const char letter : equation.output) permutation.push_back(order.find(letter));
  return {Transpose(Reshape(Transpose(attended, {0, 2, 1, 3}), shape), permutation)};
}

}  // namespace

Replacement RecognizeAttention(Rewriter& rewriter, const Site& site) {
  if (site.op != "MatMul") return {};
  Replacement fused = Fuse(site, 0);
  return fused.empty() ? Fuse(site, 1) : fused;
}

}  // namespace partita::frontend
