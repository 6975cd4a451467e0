#pragma once

// A run file gives settings in TOML, and may serve several commands. A key at its top is for every
// command that has such a setting, and one under [train] for that command alone.

#include <string>

#include "api/settings/table.h"
#include "cli/given.h"

namespace partita {

// What the file gives this command. Throws InputError for a fault anywhere in the file.
GivenValues ReadRunFile(const std::string& path, Command command);

}  // namespace partita
