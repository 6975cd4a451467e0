#pragma once

// The library's messages name a setting in backticks, as `batch` or `loss=mse`.

#include <set>
#include <string>
#include <string_view>

namespace partita {

// The text with those as flags: --batch, or --loss mse.
std::string WithFlags(std::string_view text);

std::set<std::string> SettingsNamedIn(std::string_view text);

}  // namespace partita
