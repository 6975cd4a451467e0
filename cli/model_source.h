#pragma once

#include "api/ranks.h"
#include "api/settings/table.h"
#include "cli/command_line.h"

namespace partita {

// Runs the command. Before that, it fetches a model that is named as on the hub, and converts a
// folder that turns out to need it.
int RunWithModel(const Ranks& ranks, const Invocation& invocation, CommandOptions options);

}  // namespace partita
