#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace partita {

// Bad input or usage. The message names the file, the place and the remedy.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

[[noreturn]] void FailCheck(std::string_view condition, std::string_view file, int line);

}  // namespace partita

// An invariant of partita's own. Throws std::logic_error.
#define PARTITA_CHECK(condition) \
  ((condition) ? void() : ::partita::FailCheck(#condition, __FILE__, __LINE__))
