#include "io/cache_folder.h"

#include <cstdlib>
#include <utility>

namespace partita {

std::filesystem::path CacheFolder() {
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", ""}, {"HOME", ".cache"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return std::filesystem::path(value) / below / "partita";
  }
  return {};
}

}  // namespace partita
