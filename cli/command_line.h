#pragma once

#include <optional>
#include <string_view>

#include "api/ranks.h"
#include "api/settings/table.h"
#include "cli/given.h"

namespace partita {

struct Invocation {
  Command command = Command::kInspect;
  int (*run)(const Ranks&, const CommandOptions&) = nullptr;
  GivenValues given;
};

// Such a subcommand belongs to the Python package, which also reads its flags.
bool IsPythonCommand(std::string_view name);

// Fills the options from the flags and the run file. Returns nothing if the user only asked for the
// help or the version, which it prints if it `answers`. Throws InputError.
std::optional<Invocation> ReadCommandLine(int argc, char** argv, bool answers,
                                          CommandOptions& options);

}  // namespace partita
