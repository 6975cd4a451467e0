#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace partita {

// An operator's settings, by name. Asking for one that is absent, or of another type, throws
// InputError.
class Attributes {
 public:
  using Value = std::variant<int64_t, double, std::vector<int64_t>, std::string>;
  using Map = std::map<std::string, Value, std::less<>>;

  Attributes() = default;
  Attributes(std::initializer_list<Map::value_type> values) : values_(values) {}

  void Set(const std::string& name, Value value) { values_[name] = std::move(value); }
  bool Has(std::string_view name) const { return values_.contains(name); }

  int64_t Int(std::string_view name) const;
  double Float(std::string_view name) const;
  const std::vector<int64_t>& Ints(std::string_view name) const;
  const std::string& String(std::string_view name) const;
  // An integer that is present and not zero.
  bool Flag(std::string_view name) const { return Has(name) && Int(name) != 0; }

  // Such as "axis=1 perm=[1,0]"; equal attributes give equal text.
  std::string ToString() const;

  bool operator==(const Attributes&) const = default;

 private:
  Map values_;
};

}  // namespace partita
