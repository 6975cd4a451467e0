#include "api/settings/setting.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

namespace partita {
namespace {

Words SplitAtCommas(const Words& words) {
  Words parts;
  for (const std::string& word : words) {
    for (const std::string_view part : absl::StrSplit(word, ',', absl::SkipWhitespace()))
      parts.emplace_back(absl::StripAsciiWhitespace(part));
  }
  return parts;
}

}  // namespace

Setting Setting::Within(double least, double most) && {
  bounds = {least, most};
  return std::move(*this);
}

Setting Setting::Takes(Form how, std::string placeholder) && {
  form = how;
  value_name = std::move(placeholder);
  return std::move(*this);
}

Setting Setting::Path() && {
  is_path = true;
  value_name = "PATH";
  return std::move(*this);
}

Setting Setting::Agreed() && {
  is_agreed = true;
  return std::move(*this);
}

Setting Setting::Kept(std::string leader) && {
  is_agreed = is_kept = true;
  goes_with = std::move(leader);
  return std::move(*this);
}

Setting Setting::Required(bool is_so) && {
  is_required = is_so;
  return std::move(*this);
}

Setting Setting::Needs(std::string other) && {
  needs = std::move(other);
  return std::move(*this);
}

Setting Setting::Excludes(std::string other) && {
  excludes = std::move(other);
  return std::move(*this);
}

Setting Setting::Letter(char short_name) && {
  letter = short_name;
  return std::move(*this);
}

Setting Setting::Negatable() && {
  is_negatable = true;
  return std::move(*this);
}

void Setting::Give(Words words) const {
  if (form == Form::kPair || form == Form::kCommas) words = SplitAtCommas(words);
  // No words would unset an optional field, which only a checkpoint may do.
  if (form == Form::kOne) OnlyWord(words);
  for (const std::string& word : bounds ? words : Words()) {
    double number = 0;
    FromWords({word}, number);
    if (number >= bounds->first && number <= bounds->second) continue;
    throw InputError("'{}' is not a number from {:g} to {:g}", word, bounds->first, bounds->second);
  }
  parse(words);
}

const Setting* FindSetting(const Settings& settings, std::string_view name) {
  const auto found = std::ranges::find(settings, name, &Setting::name);
  return found == settings.end() ? nullptr : &*found;
}

Setting Custom(std::string name, std::function<void(const Words&)> parse, std::string help,
               std::function<Words()> print) {
  return {std::move(name), std::move(help), std::move(print), std::move(parse)};
}

}  // namespace partita
