#include "io/byte_size.h"

#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "graph/error.h"

namespace partita {
namespace {

std::optional<double> BytesInUnit(std::string_view text) {
  std::string unit;
  for (const unsigned char letter : text) {
    if (std::isspace(letter) == 0) unit.push_back(std::tolower(letter));
  }
  if (unit.ends_with('b')) unit.pop_back();
  if (unit.empty()) return 1;
  const size_t power = std::string_view("kmgtp").find(unit[0]);
  const bool binary = unit.substr(1) == "i";
  if (power == std::string_view::npos || (unit.size() > 1 && !binary)) return std::nullopt;
  return std::pow(binary ? 1024 : 1000, power + 1);
}

}  // namespace

int64_t ParseByteSize(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::optional<double> unit = BytesInUnit(text.substr(rest - text.data()));
  const double bytes = std::round(number * unit.value_or(0));
  if (error != std::errc() || !(bytes >= 1 && bytes < 0x1p63)) {
    throw InputError("'{}' is not a size; write a positive one such as 900MB or 40GiB", text);
  }
  return static_cast<int64_t>(bytes);
}

std::string FormatByteSize(double bytes) {
  constexpr std::string_view kPrefixes = "kMGTPE";
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  size_t prefix = 0;
  bytes /= 1000;
  for (; bytes >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) bytes /= 1000;
  return fmt::format("{:.3g} {}B", bytes, kPrefixes[prefix]);
}

}  // namespace partita
