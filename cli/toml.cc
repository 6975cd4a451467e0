// CLI11 reads the keys and values. It gets one statement at a time, without comments, because over
// a whole file it counts no lines, joins repeated keys, and takes a comment in a list for a value.

#include "cli/toml.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <sstream>
#include <utility>

#include "api/ranks.h"
#include "api/text.h"

namespace partita {
namespace {

constexpr int64_t kMostBytes = 1 << 20;

struct Statement {
  std::string place;
  std::string text;
  int open_lists = 0;
};

void AddLine(const std::string& line, const std::string& place, Statement& statement) {
  size_t end = 0;
  for (; end < line.size() && line[end] != '#'; ++end) {
    if (line[end] == '[') ++statement.open_lists;
    if (line[end] == ']') --statement.open_lists;
    if (!absl::ascii_isascii(line[end])) {
      throw InputError(
          "{}: has a curly quote, a no-break space or the like outside straight quotes", place);
    }
    if (line[end] != '"' && line[end] != '\'') continue;
    end = CLI::detail::close_sequence(line, end, line[end]);
    if (end >= line.size()) throw InputError("{}: a quote is not closed on its line", place);
  }
  if (statement.open_lists < 0) throw InputError("{}: a ] closes no list", place);
  statement.text =
      std::string(absl::StripAsciiWhitespace(statement.text + " " + line.substr(0, end)));
}

std::vector<Statement> StatementsOf(const std::string& path) {
  const std::string text =
      absl::StrReplaceAll(ReadTextFile(path, kMostBytes), {{"\r\n", "\n"}, {"\r", "\n"}});
  if (text.find('\0') != std::string::npos)
    throw InputError("{}: is not text in UTF-8; save it as that", path);
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  std::vector<Statement> statements;
  Statement next;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string place = fmt::format("{}:{}", path, i + 1);
    if (next.text.empty()) next.place = place;
    AddLine(lines[i], place, next);
    if (next.open_lists == 0 && !next.text.empty()) statements.push_back(std::exchange(next, {}));
  }
  if (next.open_lists > 0) throw InputError("{}: a [ is not closed", next.place);
  return statements;
}

TomlEntry Read(const Statement& statement) {
  const std::string& text = statement.text;
  const bool is_header = text.starts_with('[');
  // CLI11 would take any other line for a switch.
  const bool is_sound = is_header ? text.ends_with(']') : text.find('=') != std::string::npos;
  if (text.ends_with('=')) throw InputError("{}: '{:.80}' has no value", statement.place, text);
  std::vector<CLI::ConfigItem> items;
  try {
    std::istringstream stream(text);
    if (is_sound) items = CLI::ConfigTOML().from_config(stream);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}: {}; text in 'single quotes' is taken as it stands", statement.place,
                     error.what());
  }
  // Items named "++" open a section, level by level.
  if (is_header) std::erase_if(items, [](const auto& item) { return item.name != "++"; });
  if (items.empty() || items.back().name.empty())
    throw InputError("{}: '{:.80}' is neither key = value nor a [section]", statement.place, text);
  const CLI::ConfigItem& item = items.back();
  const std::string section(absl::StripAsciiWhitespace(absl::StrJoin(item.parents, ".")));
  return {statement.place, section, is_header ? "" : item.name, item.inputs};
}

}  // namespace

std::vector<TomlEntry> ReadToml(const std::string& path) {
  std::vector<TomlEntry> entries;
  std::string section;
  for (const Statement& statement : StatementsOf(path)) {
    TomlEntry& entry = entries.emplace_back(Read(statement));
    if (entry.key.empty()) {
      section = entry.section;
    } else if (!section.empty()) {
      entry.section = entry.section.empty() ? section : section + "." + entry.section;
    }
  }
  return entries;
}

}  // namespace partita
