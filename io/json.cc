#include "io/json.h"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "graph/error.h"

namespace partita {
namespace {

// Enough for a header of 400,000 tensors. A parsed value takes about 100 bytes.
constexpr int64_t kMaxValues = 4'000'000;
// Copying or printing a value recurses.
constexpr int kMaxDepth = 100;

bool NestsWithin(const nlohmann::json& value, int depth) {
  const auto fits = [&](const nlohmann::json& inner) { return NestsWithin(inner, depth - 1); };
  return value.is_primitive() || (depth > 0 && std::ranges::all_of(value, fits));
}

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
  if (!NestsWithin(value, kMaxDepth))
    throw InputError("{}: nests past the limit of {} levels; is it the right file?", source,
                     kMaxDepth);
  if (!value.is_object()) {
    throw InputError("{}: holds {}, where a JSON object is needed", source, Describe(value));
  }
  return value;
}

std::string Describe(const nlohmann::json& value) {
  if (value.is_structured() && !std::ranges::all_of(value, &nlohmann::json::is_primitive)) {
    return fmt::format("an {}", value.type_name());
  }
  return fmt::format("{:.80}", value.dump());
}

}  // namespace partita
