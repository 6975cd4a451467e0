#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace partita {

// A line of a table. Its accessors throw InputError, naming the place and the column.
struct Row {
  std::string place;
  std::map<std::string, std::string> cells;

  const std::string& Text(const std::string& column) const;
  double Positive(const std::string& column) const;
  int Count(const std::string& column) const;
};

// Reads CSV whose first line names the columns. A quoted cell may hold commas, but no line break.
std::vector<Row> ParseTable(std::string_view text, const std::string& source);

}  // namespace partita
