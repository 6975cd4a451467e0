#include "io/json.h"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "graph/error.h"

namespace partita {
namespace {

// Enough for a header of 400,000 tensors. A parsed value takes about 100 bytes.
constexpr int64_t kMaxValues = 4'000'000;

}  // namespace

nlohmann::json ParseJsonObject(std::string_view text, const std::string& source) {
  const auto starts_value = [](char c) { return c == ',' || c == '[' || c == '{'; };
  if (std::ranges::count_if(text, starts_value) > kMaxValues) {
    throw InputError("{}: holds over {} values, the limit for JSON", source, kMaxValues);
  }
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();  // It opens with "[json.exception...] ".
    throw InputError("{}: is not valid JSON: {:.200}", source, reason.substr(reason.find(' ') + 1));
  }
  if (!value.is_object()) {
    throw InputError("{}: holds {}, where a JSON object is needed", source, Describe(value));
  }
  return value;
}

std::string Describe(const nlohmann::json& value) {
  // Printing recurses, so a deeply nested value could overflow the stack.
  if (value.is_structured() && !std::ranges::all_of(value, &nlohmann::json::is_primitive)) {
    return fmt::format("an {}", value.type_name());
  }
  return fmt::format("{:.80}", value.dump());
}

}  // namespace partita
