#include "api/settings/kept.h"

#include <set>
#include <utility>

#include "api/settings/table.h"

namespace partita {
namespace {

// The kept settings for which the options were given another value.
std::set<std::string> Replaced(const SettingValues& kept, const SettingValues& own,
                               const TrainOptions& train) {
  const SettingValues defaults = KeptSettings({}, {});
  std::set<std::string> replaced;
  for (const auto& [name, words] : kept) {
    if (!own.contains(name))
      throw InputError("{}: keeps a setting {:?} that this partita lacks; upgrade partita",
                       train.checkpoints.folder, name);
    const bool is_given = train.given.contains(name) || own.at(name) != defaults.at(name);
    if (is_given && own.at(name) != words) replaced.insert(name);
  }
  return replaced;
}

}  // namespace

SettingValues KeptSettings(const RunOptions& run, const TrainOptions& train) {
  CommandOptions options{.run = run, .train = train};
  SettingValues kept;
  for (const Setting& setting : SettingsOf(Command::kTrain, options)) {
    if (setting.is_kept) kept[setting.name] = setting.print();
  }
  return kept;
}

std::vector<std::string> AdoptSettings(const SettingValues& kept, RunOptions& run,
                                       TrainOptions& train) {
  const SettingValues own = KeptSettings(run, train);
  const std::set<std::string> replaced = Replaced(kept, own, train);
  CommandOptions options{.run = run, .train = train};
  std::vector<std::string> notices;
  std::string adopted;
  for (const Setting& setting : SettingsOf(Command::kTrain, options)) {
    const std::string& name = setting.name;
    if (!kept.contains(name) || kept.at(name) == own.at(name)) continue;
    const std::string value = ShowWords(kept.at(name));
    if (replaced.contains(name) || replaced.contains(setting.goes_with)) {
      notices.push_back(fmt::format("`{}` is now {}, in place of the checkpoint's {}", name,
                                    ShowWords(own.at(name)), value));
      continue;
    }
    try {
      setting.parse(kept.at(name));
    } catch (const InputError&) {
      throw InputError("{}: keeps {} for `{}`, which this partita cannot read; give it a value",
                       train.checkpoints.folder, value, name);
    }
    adopted += fmt::format(" `{}={}`", name, value);
  }
  if (!adopted.empty()) notices.push_back("The run keeps its settings:" + adopted);
  run = std::move(options.run);
  train = std::move(options.train);
  return notices;
}

}  // namespace partita
