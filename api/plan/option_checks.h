#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "graph/error.h"

namespace partita {

// For the library's callers: the command line checks its flags as it reads them.
inline void RequirePositive(std::string_view option, std::optional<int64_t> count) {
  if (count && *count < 1) throw InputError("{} is {}, but must be 1 or more", option, *count);
}

}  // namespace partita
