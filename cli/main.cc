#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <map>

#include "api/text.h"
#include "api/world.h"
#include "cli/command.h"
#include "cli/output.h"

namespace partita {
namespace {

// A mistyped word is the cause, even where the parser misses a required one first.
std::string Complaint(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& command = chosen.empty() ? app : *chosen.front();
  std::vector<std::string> known;
  for (const CLI::App* subcommand : command.get_subcommands({}))
    known.push_back(subcommand->get_name());
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  for (const std::string& word : command.remaining()) {
    if (!chosen.empty() && !word.starts_with('-')) continue;
    const std::string typed = word.substr(0, word.find('='));
    const std::string suggestion = Suggestion(typed, known);
    return fmt::format("{} has no {} {}{}", command.get_name(),
                       word.starts_with('-') ? "flag" : "subcommand", typed,
                       suggestion.empty() ? "; see --help" : suggestion);
  }
  return fmt::format("{}; see --help", error.what());
}

int Dispatch(const Ranks& ranks, int argc, char** argv) {
  CLI::App app("Plans how to split a model over devices, and trains it there.", "partita");
  app.set_version_flag("--version", fmt::format("partita {}", kVersion));
  app.footer(
      "Example: partita plan model.onnx --batch 64 --devices 4\nEach subcommand's --help has its "
      "flags and an example.");
  app.require_subcommand(1);
  std::map<const CLI::App*, Action> actions;
  const auto add = [&](const char* name, const char* about, Action (*set_up)(CLI::App&)) {
    CLI::App* command = app.add_subcommand(name, about);
    actions[command] = set_up(*command);
  };
  add("inspect", "List a model's inputs, parameters and operators", SetUpInspect);
  add("plan", "Search for a plan, and predict its time and memory", SetUpPlan);
  add("train", "Train, under mpirun or alone as one rank", SetUpTrain);
  add("eval", "Measure the loss and accuracy, without training", SetUpEval);
  add("bench", "Time training on random weights and data", SetUpBench);
  add("check", "Compare outputs and gradients across plans with those of float64", SetUpCheck);
  add("calibrate", "Measure these ranks' kernels and links, and write a cluster file",
      SetUpCalibrate);

  bool answered = false;
  ranks.Together([&] {
    try {
      app.parse(argc, argv);
    } catch (const CLI::Success& request) {
      if (ranks.is_first()) app.exit(request);
      answered = true;
    } catch (const CLI::ParseError& error) {
      throw InputError("{}", Complaint(app, error));
    }
  });
  if (answered) return 0;
  const CLI::App* chosen = app.get_subcommands().front();
  const bool needs_ranks = chosen->get_name() != "inspect" && chosen->get_name() != "plan";
  if (const std::string fault = LauncherFault(); needs_ranks && !fault.empty())
    throw InputError("{}", fault);
  return actions.at(chosen)(ranks);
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
    if (world->rank() == 0) std::cerr << fmt::format("partita: {}\n", error.what());
    return error.status();
  } catch (const std::exception& error) {
    const bool has_others = world && world->size() > 1;
    std::cerr << fmt::format(
        "partita: {}{}\n", has_others ? fmt::format("rank {}: ", world->rank()) : "", error.what());
    if (has_others) world->Abort(ExitStatusOf(error));
    return ExitStatusOf(error);
  }
}

}  // namespace
}  // namespace partita

int main(int argc, char** argv) { return partita::Main(argc, argv); }
