#pragma once

#include <string>
#include <vector>

#include "ops_info/op_info.h"

namespace partita {

struct NamedSample {
  std::string op;
  Sample sample;
};

// Cases just large enough to cross the boundaries of vectors, tiles and threads' shares, with
// sizes that none of those divide.
std::vector<NamedSample> LargeSamples();

}  // namespace partita
