#include "runtime/cuda/library_cache.h"

#include <fmt/format.h>

#include <cstdio>

namespace partita::cuda {

void LibraryCache::Warn(const std::string& warning) {
  if (warnings_.insert(warning).second) fmt::print(stderr, "warning: {}\n", warning);
}

}  // namespace partita::cuda
