#pragma once

#include <string>
#include <utility>
#include <vector>

#include "api/session.h"
#include "api/settings/table.h"

namespace partita {

// Named values that must be the same on every rank.
using Facts = std::vector<std::pair<std::string, std::string>>;

Facts AgreedSettings(Command command, CommandOptions options);
Facts FactsOf(const Job& job, const RunOptions& run);

// All ranks must call it, with the same names. Throws SharedError, with the first difference.
void RequireAgreement(const Ranks& ranks, const Facts& facts);

}  // namespace partita
