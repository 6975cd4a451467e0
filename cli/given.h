#pragma once

// The settings that a user gave, on the command line or in a run file.

#include <cstdint>
#include <map>
#include <string>

#include "api/settings/setting.h"

namespace partita {

struct GivenValue {
  // A later source wins over an earlier one.
  enum class Source : uint8_t { kTopOfFile, kSectionOfFile, kCommandLine };

  Words words;
  Source source = Source::kCommandLine;
  std::string place;  // In a file, such as "run.toml:3".
};

// By the settings' names.
using GivenValues = std::map<std::string, GivenValue>;

// Throws InputError, which names the flag, or the file's line and key.
void Give(const Setting& setting, const GivenValue& value);

// Fills the settings' options. Of two values that exclude each other, the one from the earlier
// source is dropped. Throws InputError.
void GiveAll(const Settings& settings, GivenValues& given);

// Adds to an error's message where in `run_file` the settings and paths that it names were given.
std::string WithPlacesInFile(const std::string& message, const Settings& settings,
                             const GivenValues& given, const std::string& run_file);

}  // namespace partita
