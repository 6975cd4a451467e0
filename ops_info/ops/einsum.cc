// NumPy's einsum and matmul, written with the stricter MatMul operator.

#include <algorithm>
#include <map>
#include <string>

#include "ops_info/ops/checks.h"
#include "ops_info/ops/equation.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

// A value with a letter for each dimension.
struct Term {
  Value value;
  std::string letters;

  int64_t Extent(char letter) const { return value.dim(letters.find(letter)); }
};

// The same elements, without the dimensions of extent 1 for which `drops` holds.
template <typename Predicate>
Term Squeeze(const Term& term, const Predicate& drops) {
  std::string letters;
  Shape shape;
  for (const char letter : term.letters) {
    if (term.Extent(letter) == 1 && drops(letter)) continue;
    letters += letter;
    shape.push_back(term.Extent(letter));
  }
  return {Reshape(term.value, shape), letters};
}

// The term's dimensions in the order of `letters`, with an extent of 1 for each that it lacks.
Value Arrange(const Term& term, const std::string& letters) {
  std::vector<int64_t> permutation;
  Shape shape;
  for (const char letter : letters) {
    const bool has = HasLetter(term.letters, letter);
    if (has) permutation.push_back(term.letters.find(letter));
    shape.push_back(has ? term.Extent(letter) : 1);
  }
  return Reshape(Transpose(term.value, permutation), shape);
}

// Takes the diagonal wherever a letter repeats: every (n + 1)th element of the n x n square.
Term Diagonals(Term term) {
  for (size_t second = 0; second < term.letters.size(); ++second) {
    const char letter = term.letters[second];
    const size_t first = term.letters.find(letter);
    if (first == second) continue;
    const int64_t extent = term.value.dim(first);
    if (term.value.dim(second) != extent) {
      throw InputError("the two dimensions '{}' of {} differ", letter,
                       ToString(term.value.shape()));
    }
    std::vector<int64_t> permutation;
    std::string letters;
    Shape shape;
    for (size_t d = 0; d < term.letters.size(); ++d) {
      if (d == first || d == second) continue;
      permutation.push_back(d);
      letters += term.letters[d];
      shape.push_back(term.value.dim(d));
    }
    permutation.push_back(first);
    permutation.push_back(second);
    shape.push_back(extent * extent);
    const Value squares = Reshape(Transpose(term.value, permutation), shape);
    return Diagonals({Slice(squares, -1, 0, extent, extent + 1), letters + letter});
  }
  return term;
}

// Sums over the letters that are not `needed`.
Term SumOthers(const Term& term, const std::string& needed) {
  std::vector<int64_t> axes;
  std::string letters;
  for (size_t d = 0; d < term.letters.size(); ++d) {
    if (HasLetter(needed, term.letters[d])) {
      letters += term.letters[d];
    } else {
      axes.push_back(d);
    }
  }
  return {ReduceSum(term.value, axes), letters};
}

// The product of two terms, summed over all but the `needed` letters, which keep their order.
Term Contract(Term a, Term b, const std::string& needed) {
  a = SumOthers(a, needed + b.letters);
  b = SumOthers(b, needed + a.letters);
  std::string letters;
  for (const char letter : needed) {
    if (HasLetter(a.letters + b.letters, letter) && !HasLetter(letters, letter)) letters += letter;
  }
  if (std::ranges::all_of(a.letters, [&](char letter) { return HasLetter(letters, letter); })) {
    const Value left = Arrange(a, letters);
    return {left * Arrange(b, letters), letters};
  }
  const std::string equation = fmt::format("{},{}->{}", a.letters, b.letters, letters);
  return {a.value.builder().Apply("MatMul", {a.value, b.value}, {{"equation", equation}}), letters};
}

}  // namespace

Value Einsum(std::string_view text, const std::vector<Value>& operands) {
  const Equation equation = ParseEquation(text);
  if (equation.inputs.size() != operands.size()) {
    throw InputError("the equation '{}' has {} operands, not {}", text, equation.inputs.size(),
                     operands.size());
  }
  std::vector<Term> terms;
  std::map<char, int64_t> extents;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::string& letters = equation.inputs[i];
    ExpectRank(operands[i].tensor().type(), letters.size(),
               fmt::format("the operand '{}' of '{}'", letters, text));
    const Term& term = terms.emplace_back(Diagonals({operands[i], letters}));
    for (const char letter : term.letters) {
      int64_t& extent = extents.emplace(letter, 1).first->second;
      if (extent == 1) extent = term.Extent(letter);
      if (term.Extent(letter) != 1 && term.Extent(letter) != extent) {
        throw InputError("in '{}', '{}' is both {} and {}", text, letter, extent,
                         term.Extent(letter));
      }
    }
  }
  for (Term& term : terms) term = Squeeze(term, [&](char letter) { return extents[letter] != 1; });

  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = equation.output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].letters;
    result = Contract(result, terms[i], needed);
  }
  return Arrange(SumOthers(result, equation.output), equation.output);
}

Value MatMul(Value a, Value b) {
  constexpr std::string_view kBatchLetters = "bcdefghijlopqrstuvwxyz";
  const int a_batch = std::max(a.rank() - 2, 0);
  const int b_batch = std::max(b.rank() - 2, 0);
  const int batch = std::max(a_batch, b_batch);
  if (a.rank() == 0 || b.rank() == 0 || a.dim(-1) != b.dim(b_batch)) {
    throw InputError("MatMul cannot multiply {} by {}", ToString(a.shape()), ToString(b.shape()));
  }
  if (batch > std::ssize(kBatchLetters)) {
    throw InputError("MatMul takes at most {} batch dimensions, not {}", kBatchLetters.size(),
                     batch);
  }
  const auto last = [&](int count) { return kBatchLetters.substr(batch - count, count); };
  const std::string_view m = a.rank() > 1 ? "m" : "";
  const std::string_view n = b.rank() > 1 ? "n" : "";
  return Einsum(
      fmt::format("{}{}k,{}k{}->{}{}{}", last(a_batch), m, last(b_batch), n, last(batch), m, n),
      {a, b});
}

}  // namespace partita
