#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace partita {

// Parses an object, with comments allowed, in bounded memory. `source` opens the message of any
// InputError.
nlohmann::json ParseJsonObject(std::string_view text, const std::string& source);

// A short form of any value, for a message.
std::string Describe(const nlohmann::json& value);

}  // namespace partita
