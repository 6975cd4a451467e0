#pragma once

#include <string>
#include <vector>

namespace partita {

// Runs this program with these arguments as `count` ranks on this machine, and returns their exit
// status. Meanwhile a signal stops them as it would stop a single rank.
int RunOwnRanks(int count, const std::vector<std::string>& arguments);

// Whether this process is one of those.
bool IsOwnRank();

}  // namespace partita
