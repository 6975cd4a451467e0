#pragma once

#include <string>
#include <vector>

namespace partita {

// Whether all of `name` matches a shell pattern with `*`, `?` and `[...]`, where `*` also spans
// dots and slashes. Any name matches itself, even one with brackets.
bool MatchesGlob(const std::string& pattern, const std::string& name);

bool MatchesAnyGlob(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace partita
