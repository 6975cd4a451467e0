#include "cli/run_file.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <utility>

#include "api/text.h"
#include "cli/toml.h"

namespace partita {
namespace {

using Source = GivenValue::Source;

// The settings of each command that reads a run file, by the command's name.
using Sections = std::map<std::string, Settings>;

Sections SectionsOf(CommandOptions& options) {
  Sections sections;
  for (const Command command : kCommands) {
    Settings settings = SettingsOf(command, options);
    if (FindSetting(settings, "config") != nullptr) sections[NameOf(command)] = std::move(settings);
  }
  return sections;
}

void RequireSection(const TomlEntry& entry, const Sections& sections) {
  if (entry.section.empty() || sections.contains(entry.section)) return;
  Words names;
  for (const auto& [name, settings] : sections) names.push_back(name);
  throw InputError("{}: a section is for one of the commands {}, and [{}] is not{}", entry.place,
                   fmt::join(names, ", "), entry.section, Suggestion(entry.section, names));
}

// Those that the entry may mean, with those of `command` first.
std::vector<const Setting*> CandidatesFor(const TomlEntry& entry, const Sections& sections,
                                          const std::string& command) {
  std::vector<const Setting*> candidates;
  for (const auto& [name, settings] : sections) {
    if (!entry.section.empty() && entry.section != name) continue;
    auto place = name == command ? candidates.begin() : candidates.end();
    for (const Setting& setting : settings) place = candidates.insert(place, &setting) + 1;
  }
  return candidates;
}

// By its name, or else by its help, which has "learning rate" for lr.
std::string NearestTo(const std::string& key, const std::vector<const Setting*>& candidates) {
  Words names;
  for (const Setting* setting : candidates) names.push_back(setting->name);
  if (std::string suggestion = Suggestion(key, names); !suggestion.empty()) return suggestion;
  const std::string phrase = absl::StrReplaceAll(key, {{"-", " "}, {"_", " "}});
  for (const Setting* setting : candidates) {
    if (phrase.size() > 3 && absl::StrContainsIgnoreCase(setting->help, " " + phrase))
      return fmt::format("; did you mean {}?", setting->name);
  }
  return "; the keys are the flags of --help, without their dashes";
}

std::string WithHome(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && (path == "~" || path.starts_with("~/")) ? home + path.substr(1) : path;
}

// In sorted order. A pattern that matches nothing stays, to be reported as a missing file.
Words MatchesOf(const std::string& pattern) {
  std::error_code ignored;
  if (std::filesystem::exists(pattern, ignored)) return {pattern};
  glob_t found{};
  Words paths = {pattern};
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// Does what a shell would have done to the flag's words.
Words Expanded(const Words& words, const Setting& setting) {
  if (!setting.is_path) return words;
  Words paths;
  for (const std::string& word : words) {
    const std::string path = WithHome(word);
    const Words matches = setting.form == Setting::Form::kSeveral ? MatchesOf(path) : Words{path};
    paths.insert(paths.end(), matches.begin(), matches.end());
  }
  return paths;
}

// The entry's setting, and a value that it has taken.
std::pair<const Setting*, GivenValue> Interpret(const TomlEntry& entry,
                                                const std::vector<const Setting*>& candidates) {
  const std::string key = absl::StrReplaceAll(entry.key, {{"_", "-"}});
  if (key == "config") throw InputError("{}: a run file cannot name another", entry.place);
  const auto found = std::ranges::find_if(candidates, [&](const Setting* setting) {
    return key == setting->name || (setting->is_negatable && key == "no-" + setting->name);
  });
  if (found == candidates.end()) {
    throw InputError("{}: {} no setting '{:.80}'{}", entry.place,
                     entry.section.empty() ? "there is" : entry.section + " has", entry.key,
                     NearestTo(entry.key, candidates));
  }
  const Setting& setting = **found;
  GivenValue value{Expanded(entry.values, setting),
                   entry.section.empty() ? Source::kTopOfFile : Source::kSectionOfFile,
                   entry.place};
  Give(setting, value);
  if (key != setting.name) value.words = ToWords(setting.print() == ToWords(false));
  return {&setting, std::move(value)};
}

}  // namespace

GivenValues ReadRunFile(const std::string& path, Command command) {
  CommandOptions trial;
  const Sections sections = SectionsOf(trial);
  const std::string own = NameOf(command);
  std::map<std::string, GivenValues> by_section;
  for (const TomlEntry& entry : ReadToml(path)) {
    RequireSection(entry, sections);
    if (entry.key.empty()) continue;
    const auto [setting, value] = Interpret(entry, CandidatesFor(entry, sections, own));
    const auto [first, is_new] = by_section[entry.section].emplace(setting->name, value);
    if (!is_new)
      throw InputError("{}: {} is set already, at {}", entry.place, first->first,
                       first->second.place);
  }
  GivenValues given = std::move(by_section[own]);
  for (const auto& [name, value] : by_section[""]) {
    if (FindSetting(sections.at(own), name) != nullptr) given.emplace(name, value);
  }
  return given;
}

}  // namespace partita
