#include <csignal>
#include <iostream>
#include <optional>

#include "api/world.h"
#include "cli/command_line.h"
#include "cli/flag_spelling.h"
#include "cli/model_source.h"
#include "cli/output.h"
#include "cli/own_ranks.h"
#include "cli/python_package.h"

namespace partita {
namespace {

int Dispatch(const Ranks& ranks, int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (argc > 1 && IsPythonCommand(arguments[0])) return RunPythonCommand(arguments);
  CommandOptions options;
  std::optional<Invocation> invocation;
  ranks.Together([&] { invocation = ReadCommandLine(argc, argv, ranks.is_first(), options); });
  if (!invocation) return 0;
  const Command command = invocation->command;
  const bool needs_ranks = command != Command::kInspect && command != Command::kPlan;
  if (const std::string fault = LauncherFault(); needs_ranks && !fault.empty())
    throw InputError("{}", fault);
  if (const int started = ranks.world().size(); options.ranks.value_or(started) != started) {
    if (!StartedAsMpiRank()) return RunOwnRanks(*options.ranks, arguments);
    throw SharedError(2, fmt::format("--ranks is {}, but a launcher has started {}; use only one",
                                     *options.ranks, started));
  }
  try {
    return RunWithModel(ranks, *invocation, options);
  } catch (const SharedError& error) {
    throw SharedError(error.status(),
                      WithPlacesInFile(error.what(), SettingsOf(command, options),
                                       invocation->given, options.run.job.run_file));
  }
}

int Main(int argc, char** argv) {
  // A reader that goes away, or a file that grows past its limit, is an error to report.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::unique_ptr<World> world;
  try {
    // Under another launcher, what needs no ranks still works.
    world = LauncherFault().empty() ? JoinMpiWorld() : MakeSoloWorld();
    return Dispatch(Ranks(*world, PrintNotice), argc, argv);
  } catch (const SharedError& error) {
    if (world->rank() == 0) std::cerr << fmt::format("partita: {}\n", WithFlags(error.what()));
    return error.status();
  } catch (const std::exception& error) {
    const bool has_others = world && world->size() > 1;
    std::cerr << fmt::format("partita: {}{}\n",
                             has_others ? fmt::format("rank {}: ", world->rank()) : "",
                             WithFlags(error.what()));
    if (has_others) world->Abort(ExitStatusOf(error));
    return ExitStatusOf(error);
  }
}

}  // namespace
}  // namespace partita

int main(int argc, char** argv) { return partita::Main(argc, argv); }
