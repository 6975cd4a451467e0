#pragma once

// A command's settings as its flags. The flag library only collects their words, as a run file may
// give more.

#include "api/settings/setting.h"
#include "cli/given.h"

namespace CLI {
class App;
}

namespace partita {

// The settings must still hold their defaults, which the help shows.
void AddFlags(const Settings& settings, CLI::App& command);

// After parsing.
GivenValues FlagsGiven(const Settings& settings, const CLI::App& command);

}  // namespace partita
