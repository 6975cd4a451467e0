#pragma once

#include <filesystem>

namespace partita {

// partita's folder in the user's cache, which may not exist yet. Empty if the user has no home.
std::filesystem::path CacheFolder();

}  // namespace partita
