#pragma once

#include <string>
#include <vector>

namespace partita {

// A key with its values, or the header of a section.
struct TomlEntry {
  std::string place;    // Such as "run.toml:3".
  std::string section;  // Empty at the top of the file.
  std::string key;      // Empty for a header.
  std::vector<std::string> values;
};

// In the file's order. Throws InputError, naming the line.
std::vector<TomlEntry> ReadToml(const std::string& path);

}  // namespace partita
