#pragma once

// One row of the table of settings, and the functions that declare one.

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "api/settings/words.h"
#include "graph/error.h"

namespace partita {

// A setting is bound to a field of some options, which must outlive it. What that field holds at
// first is the default.
struct Setting {
  // How it takes its values.
  enum class Form : uint8_t {
    kSwitch,      // True by its name alone.
    kOne,         // One value.
    kPositional,  // One, which a command line gives without a name.
    kPair,        // Two, which a comma may join.
    kRepeated,    // One more each time that it is named.
    kCommas,      // The same, but commas may join several.
    kSeveral,     // All that follow its name.
  };

  // Each of these gives the same setting, with one more property.
  Setting Within(double least, double most) &&;
  // `placeholder` stands for a value in the help, as GLOB does.
  Setting Takes(Form how, std::string placeholder) &&;
  Setting Path() &&;
  // The ranks refuse to start unless all have the same value.
  Setting Agreed() &&;
  // It is agreed, and checkpoints keep it, so its name and its words are part of their format. The
  // kept value lapses if a resumed run is given another value for the setting `leader`.
  Setting Kept(std::string leader = "") &&;
  Setting Required(bool is_so = true) &&;
  Setting Needs(std::string other) &&;
  Setting Excludes(std::string other) &&;
  Setting Letter(char short_name) &&;
  // A switch that "no-" before its name turns off.
  Setting Negatable() &&;

  // Takes what a user gave. Throws InputError, which does not name the setting.
  void Give(Words words) const;

  std::string name;
  std::string help;  // If empty, the setting is left out of the help.
  std::function<Words()> print;
  std::function<void(const Words&)> parse;
  Form form = Form::kOne;
  std::string value_name = "TEXT";
  std::string group;
  std::optional<std::pair<double, double>> bounds;
  bool is_path = false;
  bool is_agreed = false;
  bool is_kept = false;
  bool is_required = false;
  bool is_negatable = false;
  char letter = 0;
  std::string goes_with;
  std::string needs;
  std::string excludes;
};

using Settings = std::vector<Setting>;

// Null if there is none of that name.
const Setting* FindSetting(const Settings& settings, std::string_view name);

// For a field that is a bool, a number, a string or a list of strings, or an optional one.
template <typename T>
Setting Field(std::string name, T& field, std::string help) {
  Setting setting{std::move(name), std::move(help), [&field] { return ToWords(field); },
                  [&field](const Words& words) { FromWords(words, field); }};
  if (std::is_same_v<T, bool>) {
    setting.form = Setting::Form::kSwitch;
  } else if (std::is_same_v<T, Words>) {
    setting.form = Setting::Form::kRepeated;
  } else if (std::is_arithmetic_v<T> || std::is_convertible_v<T, std::optional<double>>) {
    setting.value_name = "N";
  }
  return setting;
}

template <typename T>
using Choices = std::vector<std::pair<std::string, T>>;

// For a field that holds one of some values, each known by a word in lower case.
template <typename T>
Setting Choice(const std::string& name, T& field, const Choices<std::type_identity_t<T>>& choices,
               std::string help) {
  Words known;
  for (const auto& [word, value] : choices) known.push_back(word);
  const auto print = [name, &field, choices] {
    const auto choice = std::ranges::find(choices, field, &std::pair<std::string, T>::second);
    if (choice == choices.end()) throw InputError("`{}` holds a value that it does not take", name);
    return Words{choice->first};
  };
  const auto parse = [&field, choices, known](const Words& words) {
    field = choices[IndexOfChoice(OnlyWord(words), known)].second;
  };
  return {name,  std::move(help),     print,
          parse, Setting::Form::kOne, fmt::format("{{{}}}", fmt::join(known, ","))};
}

// For any other. One that is agreed or kept needs `print`.
Setting Custom(
    std::string name, std::function<void(const Words&)> parse, std::string help,
    std::function<Words()> print = [] { return Words(); });

}  // namespace partita
