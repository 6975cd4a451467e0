#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace partita {

// Such as "; did you mean --batch?", for the known word that `typed` is most likely a slip for.
// Empty if none is near.
std::string Suggestion(std::string_view typed, const std::vector<std::string>& known);

}  // namespace partita
