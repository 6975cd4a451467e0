#include "cli/flag_spelling.h"

#include <map>
#include <optional>
#include <vector>

#include "api/settings/table.h"

namespace partita {
namespace {

struct Mention {
  size_t begin = 0;  // The backticks are part of it.
  size_t end = 0;
  std::string name;
  std::optional<std::string_view> value;
  Setting::Form form = Setting::Form::kOne;
};

std::map<std::string, Setting::Form> FormsOfAllSettings() {
  std::map<std::string, Setting::Form> forms;
  CommandOptions options;
  for (const Command command : kCommands) {
    for (const Setting& setting : SettingsOf(command, options)) forms[setting.name] = setting.form;
  }
  return forms;
}

// Other text in backticks, such as a command, names no setting.
std::vector<Mention> MentionsIn(std::string_view text) {
  static const std::map<std::string, Setting::Form> kForms = FormsOfAllSettings();
  std::vector<Mention> mentions;
  for (size_t open = text.find('`'); open != std::string_view::npos;) {
    const size_t close = text.find('`', open + 1);
    if (close == std::string_view::npos) break;
    const std::string_view inside = text.substr(open + 1, close - open - 1);
    const size_t equals = inside.find('=');
    const auto known = kForms.find(std::string(inside.substr(0, equals)));
    if (known == kForms.end()) {
      open = close;
      continue;
    }
    mentions.push_back({open, close + 1, known->first, std::nullopt, known->second});
    if (equals != std::string_view::npos) mentions.back().value = inside.substr(equals + 1);
    open = text.find('`', close + 1);
  }
  return mentions;
}

std::string AsFlag(const Mention& mention) {
  const std::string flag = (mention.form == Setting::Form::kPositional ? "" : "--") + mention.name;
  if (!mention.value) return flag;
  return fmt::format("{}{}{}", flag, mention.form == Setting::Form::kSwitch ? '=' : ' ',
                     *mention.value);
}

}  // namespace

std::string WithFlags(std::string_view text) {
  std::string spelled;
  size_t done = 0;
  for (const Mention& mention : MentionsIn(text)) {
    spelled.append(text.substr(done, mention.begin - done)).append(AsFlag(mention));
    done = mention.end;
  }
  return spelled.append(text.substr(done));
}

std::set<std::string> SettingsNamedIn(std::string_view text) {
  std::set<std::string> names;
  for (const Mention& mention : MentionsIn(text)) names.insert(mention.name);
  return names;
}

}  // namespace partita
