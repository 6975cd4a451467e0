#pragma once

#include <string>

namespace partita {

// The absolute path with every link followed, also one to a file that is not there yet.
std::string ResolvedPath(const std::string& path);

// Equal for two paths only if they are one file, by any spelling or link, or would be once it is
// written. Empty for a device or a pipe, which holds nothing that a write could destroy.
std::string FileIdentity(const std::string& path);

}  // namespace partita
