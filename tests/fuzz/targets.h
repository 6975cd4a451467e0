#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace partita {

std::vector<std::string> FuzzTargets();

// Gives the bytes, as a file, to all that reads such files. Returns why they were refused, or
// nothing. Any other way to fail is a fault.
std::string Fuzz(const std::string& target, std::string_view bytes);

}  // namespace partita
