#include "cli/flags.h"

#include <CLI/CLI.hpp>

#include "cli/flag_spelling.h"

namespace partita {
namespace {

using Form = Setting::Form;

std::string FlagOf(const Setting& setting) {
  return (setting.form == Form::kPositional ? "" : "--") + setting.name;
}

std::string HelpOf(const Setting& setting) {
  std::string help = setting.help;
  const Words usual = setting.print();
  if (setting.form != Form::kSwitch && !usual.empty() && !usual[0].empty())
    help += fmt::format("; {} by default", ShowWords(usual));
  if (setting.form == Form::kRepeated) help += "; repeatable";
  if (setting.is_required) help += "; required";
  if (!setting.needs.empty()) help += fmt::format("; needs `{}`", setting.needs);
  if (!setting.excludes.empty()) help += fmt::format("; not with `{}`", setting.excludes);
  return WithFlags(help);
}

CLI::Option* AddFlag(const Setting& setting, CLI::App& command) {
  std::string names = FlagOf(setting);
  if (setting.letter != 0) names = fmt::format("-{},{}", setting.letter, names);
  if (setting.is_negatable) names += ",!--no-" + setting.name;
  if (setting.form == Form::kSwitch) return command.add_flag(names);
  CLI::Option* option = command.add_option(names)->type_name(setting.value_name);
  const Form form = setting.form;
  if (form == Form::kPair) option->type_size(2)->delimiter(',');
  if (form == Form::kRepeated || form == Form::kCommas || form == Form::kSeveral)
    option->expected(1, -1)->allow_extra_args(form == Form::kSeveral);
  return option;
}

}  // namespace

void AddFlags(const Settings& settings, CLI::App& command) {
  for (const Setting& setting : settings) {
    CLI::Option* option = AddFlag(setting, command)->description(HelpOf(setting));
    if (!setting.group.empty()) option->group(setting.group);
    if (setting.help.empty()) option->group("");  // That hides it.
  }
}

GivenValues FlagsGiven(const Settings& settings, const CLI::App& command) {
  GivenValues given;
  for (const Setting& setting : settings) {
    const Words& words = command.get_option(FlagOf(setting))->results();
    if (words.empty()) continue;
    given[setting.name].words = setting.form == Form::kSwitch ? Words{words.back()} : words;
  }
  return given;
}

}  // namespace partita
