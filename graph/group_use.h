#pragma once

#include <vector>

namespace partita {

// A group of ranks, and what one of its members needs of it, so that links can be made beforehand.
struct GroupUse {
  std::vector<int> ranks;
  // For each member, or empty for none: whether messages or all-to-alls go there, or come from it.
  std::vector<bool> sends_to;
  std::vector<bool> receives_from;
};

}  // namespace partita
