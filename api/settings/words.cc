#include "api/settings/words.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/error.h"
#include "io/suggestion.h"

namespace partita {
namespace {

// TOML groups digits, as in 10_000.
std::string WithoutGrouping(std::string word) {
  for (size_t i = 1; i + 1 < word.size(); ++i) {
    if (word[i] == '_' && absl::ascii_isdigit(word[i - 1]) && absl::ascii_isdigit(word[i + 1]))
      word.erase(i, 1);
  }
  return word;
}

// Also takes such as 1e6, as far as a double is exact.
template <typename Integer>
void ReadInteger(const Words& words, Integer& number) {
  const std::string digits = WithoutGrouping(OnlyWord(words));
  if (absl::SimpleAtoi(digits, &number)) return;
  double value = 0;
  FromWords(words, value);
  if (value != std::floor(value)) throw InputError("'{}' is not a whole number", words[0]);
  if (std::abs(value) >= 0x1p53 || !std::in_range<Integer>(static_cast<int64_t>(value)))
    throw InputError("'{}' is out of range", words[0]);
  number = static_cast<Integer>(value);
}

}  // namespace

Words ToWords(const Words& list) { return list; }

Words ToWords(const std::array<double, 2>& pair) {
  return {fmt::to_string(pair[0]), fmt::to_string(pair[1])};
}

Words ToWords(const std::map<std::string, int64_t>& dims) {
  Words words;
  for (const auto& [name, extent] : dims) words.push_back(fmt::format("{}={}", name, extent));
  return words;
}

const std::string& OnlyWord(const Words& words) {
  if (words.size() != 1) throw InputError("takes one value, but has {}: {}", words.size(), words);
  return words[0];
}

void FromWords(const Words& words, bool& is_on) {
  const std::string& word = OnlyWord(words);
  if (absl::EqualsIgnoreCase(word, "on") || absl::EqualsIgnoreCase(word, "off")) {
    is_on = absl::EqualsIgnoreCase(word, "on");
  } else if (!absl::SimpleAtob(word, &is_on)) {
    throw InputError("'{}' is neither true nor false", word);
  }
}

void FromWords(const Words& words, int& number) { ReadInteger(words, number); }

void FromWords(const Words& words, int64_t& number) { ReadInteger(words, number); }

void FromWords(const Words& words, uint64_t& number) { ReadInteger(words, number); }

void FromWords(const Words& words, double& number) {
  if (!absl::SimpleAtod(WithoutGrouping(OnlyWord(words)), &number))
    throw InputError("'{}' is not a number", words[0]);
}

void FromWords(const Words& words, std::string& text) { text = OnlyWord(words); }

void FromWords(const Words& words, Words& list) { list = words; }

void FromWords(const Words& words, std::array<double, 2>& pair) {
  if (words.size() != 2) throw InputError("takes two values, but has {}: {}", words.size(), words);
  FromWords({words[0]}, pair[0]);
  FromWords({words[1]}, pair[1]);
}

void FromWords(const Words& words, std::map<std::string, int64_t>& dims) {
  dims.clear();
  for (const std::string& word : words) {
    const size_t equals = word.rfind('=');
    int64_t extent = 0;
    if (equals == std::string::npos || !absl::SimpleAtoi(word.substr(equals + 1), &extent) ||
        extent < 1) {
      throw InputError("'{}' is not NAME=N with N above 0", word);
    }
    dims[word.substr(0, equals)] = extent;
  }
}

size_t IndexOfChoice(const std::string& word, const Words& choices) {
  const auto found = std::ranges::find(choices, absl::AsciiStrToLower(word));
  if (found == choices.end()) {
    throw InputError("'{}' is not one of {}{}", word, fmt::join(choices, ", "),
                     Suggestion(word, choices));
  }
  return found - choices.begin();
}

std::string ShowWords(const Words& words) {
  return words.empty() ? "none" : fmt::to_string(fmt::join(words, ","));
}

}  // namespace partita
