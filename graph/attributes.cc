#include "graph/attributes.h"

#include <type_traits>

#include "graph/error.h"
#include "graph/shape.h"

namespace partita {
namespace {

template <typename T>
const T& Get(const Attributes::Map& values, std::string_view name, std::string_view kind) {
  const auto found = values.find(name);
  if (found == values.end()) throw InputError("attribute '{}' is missing", name);
  const T* value = std::get_if<T>(&found->second);
  if (value == nullptr) throw InputError("attribute '{}' must be {}", name, kind);
  return *value;
}

}  // namespace

int64_t Attributes::Int(std::string_view name) const {
  return Get<int64_t>(values_, name, "an integer");
}

double Attributes::Float(std::string_view name) const {
  return Get<double>(values_, name, "a float");
}

const std::vector<int64_t>& Attributes::Ints(std::string_view name) const {
  return Get<std::vector<int64_t>>(values_, name, "a list of integers");
}

const std::string& Attributes::String(std::string_view name) const {
  return Get<std::string>(values_, name, "a string");
}

std::string Attributes::ToString() const {
  const auto print = []<typename T>(const T& value) {
    if constexpr (std::is_same_v<T, Shape>) {
      return partita::ToString(value);
    } else {
      return fmt::format("{}", value);
    }
  };
  std::string text;
  for (const auto& [name, value] : values_) {
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, std::visit(print, value));
  }
  return text;
}

}  // namespace partita
