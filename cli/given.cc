#include "cli/given.h"

#include <fmt/ranges.h>

#include <filesystem>
#include <set>

#include "cli/flag_spelling.h"

namespace partita {
namespace {

namespace fs = std::filesystem;

std::string Subject(const std::string& name, const GivenValue& value) {
  return value.place.empty() ? fmt::format("`{}`", name) : fmt::format("{}: {}", value.place, name);
}

void SettleExclusions(const Settings& settings, GivenValues& given) {
  std::set<std::string> beaten;
  for (const Setting& setting : settings) {
    const auto own = given.find(setting.name);
    const auto other = given.find(setting.excludes);
    if (own == given.end() || other == given.end()) continue;
    if (own->second.source == other->second.source)
      throw InputError("{} excludes `{}`", Subject(own->first, own->second), other->first);
    beaten.insert(own->second.source < other->second.source ? own->first : other->first);
  }
  for (const std::string& name : beaten) given.erase(name);
}

bool IsSwitchedOff(const Setting& setting) {
  return setting.form == Setting::Form::kSwitch && setting.print() == ToWords(false);
}

bool NamesPath(const std::string& message, const std::string& path) {
  return !path.empty() && (" " + message).find(" " + path + ":") != std::string::npos;
}

bool LiesOnlyBeside(const std::string& run_file, const std::string& path) {
  std::error_code ignored;
  return !fs::exists(path, ignored) && fs::exists(fs::path(run_file).parent_path() / path, ignored);
}

}  // namespace

void Give(const Setting& setting, const GivenValue& value) {
  try {
    setting.Give(value.words);
  } catch (const InputError& error) {
    throw InputError("{}: {}", Subject(setting.name, value), error.what());
  }
}

void GiveAll(const Settings& settings, GivenValues& given) {
  SettleExclusions(settings, given);
  const auto has = [&](const std::string& name) {
    return given.contains(name) && !given.at(name).words.empty();
  };
  for (const Setting& setting : settings) {
    if (setting.is_required && !has(setting.name))
      throw InputError("`{}` is required; see --help", setting.name);
    if (!given.contains(setting.name)) continue;
    const GivenValue& value = given.at(setting.name);
    Give(setting, value);
    if (!setting.needs.empty() && !has(setting.needs) && !IsSwitchedOff(setting))
      throw InputError("{} requires `{}`", Subject(setting.name, value), setting.needs);
  }
}

std::string WithPlacesInFile(const std::string& message, const Settings& settings,
                             const GivenValues& given, const std::string& run_file) {
  const std::set<std::string> named = SettingsNamedIn(message);
  Words notes;
  for (const Setting& setting : settings) {
    const auto value = given.find(setting.name);
    if (value == given.end() || value->second.place.empty()) continue;
    bool is_concerned = named.contains(setting.name);
    bool is_misplaced = false;
    for (const std::string& path : setting.is_path ? value->second.words : Words()) {
      is_concerned |= NamesPath(message, path);
      is_misplaced |= LiesOnlyBeside(run_file, path);
    }
    if (!is_concerned) continue;
    notes.push_back(
        fmt::format("{} sets {}{}", value->second.place, setting.name,
                    is_misplaced ? ", and its paths start from the working folder" : ""));
  }
  return notes.empty() ? message : fmt::format("{} ({})", message, fmt::join(notes, "; "));
}

}  // namespace partita
