#pragma once

#include "api/ranks.h"
#include "api/settings/table.h"

namespace partita {

// What each subcommand does once its settings are read. They return the exit status.
int RunInspect(const Ranks& ranks, const CommandOptions& options);
int RunPlan(const Ranks& ranks, const CommandOptions& options);
int RunTrain(const Ranks& ranks, const CommandOptions& options);
int RunEval(const Ranks& ranks, const CommandOptions& options);
int RunBench(const Ranks& ranks, const CommandOptions& options);
int RunCheck(const Ranks& ranks, const CommandOptions& options);
int RunCalibrate(const Ranks& ranks, const CommandOptions& options);

}  // namespace partita
