#include "io/glob.h"

#include <fnmatch.h>

#include <algorithm>

namespace partita {

bool MatchesGlob(const std::string& pattern, const std::string& name) {
  return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool MatchesAnyGlob(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const auto& pattern) { return MatchesGlob(pattern, name); });
}

}  // namespace partita
