#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace partita {

// Such as "; did you mean --batch?", for the known word that `typed` is most likely a slip for.
// Empty if none is near.
std::string Suggestion(std::string_view typed, const std::vector<std::string>& known);

// Whether `typed` is `known` but for case, punctuation and one slip, or two in a long word.
bool IsSlipFor(std::string_view typed, std::string_view known);

}  // namespace partita
