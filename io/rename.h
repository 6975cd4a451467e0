#pragma once

#include <string>

namespace partita {

// Renames a file or a folder in a way that survives a power cut. Throws std::system_error.
void RenameDurably(const std::string& from, const std::string& to);

}  // namespace partita
