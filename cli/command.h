#pragma once

#include <functional>

#include "api/ranks.h"

namespace CLI {
class App;
}

namespace partita {

// What a subcommand does once its flags are read. Returns the exit status.
using Action = std::function<int(const Ranks&)>;

// Each adds its flags to a subcommand.
Action SetUpInspect(CLI::App& command);
Action SetUpPlan(CLI::App& command);
Action SetUpTrain(CLI::App& command);
Action SetUpEval(CLI::App& command);
Action SetUpBench(CLI::App& command);
Action SetUpCheck(CLI::App& command);
Action SetUpCalibrate(CLI::App& command);

}  // namespace partita
