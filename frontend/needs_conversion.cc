#include "frontend/needs_conversion.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace partita {
namespace {

// As one argument of a shell's command, which no program takes for a flag.
std::string AsArgument(std::string path) {
  if (path.starts_with('-')) path.insert(0, "./");
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("+,-./:@_").find(c) != std::string_view::npos;
  };
  if (std::ranges::all_of(path, is_plain)) return path;
  std::string quoted = "'";
  for (const char c : path) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

}  // namespace

NeedsConversion::NeedsConversion(std::string_view reason, std::string folder,
                                 std::optional<int64_t> sequence, bool is_for_sequence)
    : InputError("{}; run `python -m partita convert {}`{}", reason, AsArgument(folder),
                 is_for_sequence && sequence ? fmt::format(" with `seq={}`", *sequence) : ""),
      folder_(std::move(folder)),
      sequence_(sequence) {}

}  // namespace partita
