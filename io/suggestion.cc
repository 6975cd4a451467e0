#include "io/suggestion.h"

#include <algorithm>
#include <cctype>

namespace partita {
namespace {

std::string LettersAndDigits(std::string_view word) {
  constexpr size_t kLongest = 64;
  std::string kept;
  for (const unsigned char c : word.substr(0, kLongest)) {
    if (std::isalnum(c) != 0) kept.push_back(std::tolower(c));
  }
  return kept;
}

// Letters added, dropped or changed, or two neighbours swapped.
size_t Edits(const std::string& a, const std::string& b) {
  std::vector edits(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      best = std::min(
          {edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        best = std::min(best, edits[i - 2][j - 2] + 1);
    }
  }
  return edits[a.size()][b.size()];
}

}  // namespace

bool IsSlipFor(std::string_view typed, std::string_view known) {
  const std::string word = LettersAndDigits(typed);
  const std::string other = LettersAndDigits(known);
  const size_t allowed = other.size() < 5 ? 0 : other.size() < 12 ? 1 : 2;
  return word.size() <= other.size() + allowed && other.size() <= word.size() + allowed &&
         Edits(word, other) <= allowed;
}

std::string Suggestion(std::string_view typed, const std::vector<std::string>& known) {
  const std::string word = LettersAndDigits(typed);
  const size_t allowed = (word.size() + 1) / 3;
  std::string suggestion;
  size_t least = -1;
  for (const std::string& candidate : known) {
    const std::string other = LettersAndDigits(candidate);
    const size_t edits = Edits(word, other);
    // As "--batch-size" is for "--batch", or "a100" for "a100-80gb".
    const bool begins_alike = std::min(word.size(), other.size()) >= 3 &&
                              (word.starts_with(other) || other.starts_with(word));
    if (edits >= least || (edits > allowed && !begins_alike)) continue;
    least = edits;
    suggestion = "; did you mean " + candidate + "?";
  }
  return suggestion;
}

}  // namespace partita
