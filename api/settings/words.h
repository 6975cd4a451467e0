#pragma once

// The values of settings as text, which is how flags, run files and checkpoints hold them.

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

namespace partita {

// A value that is not set has no words.
using Words = std::vector<std::string>;

template <typename T>
Words ToWords(const T& value) {
  return {fmt::to_string(value)};
}

template <typename T>
Words ToWords(const std::optional<T>& value) {
  return value ? ToWords(*value) : Words();
}

Words ToWords(const Words& list);
Words ToWords(const std::array<double, 2>& pair);
Words ToWords(const std::map<std::string, int64_t>& dims);

// These throw InputError, which says what is wrong with the words, but not whose they are.
const std::string& OnlyWord(const Words& words);
void FromWords(const Words& words, bool& is_on);
void FromWords(const Words& words, int& number);
void FromWords(const Words& words, int64_t& number);
void FromWords(const Words& words, uint64_t& number);
void FromWords(const Words& words, double& number);
void FromWords(const Words& words, std::string& text);
void FromWords(const Words& words, Words& list);
void FromWords(const Words& words, std::array<double, 2>& pair);
void FromWords(const Words& words, std::map<std::string, int64_t>& dims);

template <typename T>
void FromWords(const Words& words, std::optional<T>& value) {
  value.reset();
  if (!words.empty()) FromWords(words, value.emplace());
}

// Where `word` is among the choices, in any letter case. Throws InputError.
size_t IndexOfChoice(const std::string& word, const Words& choices);

// For messages: joined by commas, or "none".
std::string ShowWords(const Words& words);

}  // namespace partita
