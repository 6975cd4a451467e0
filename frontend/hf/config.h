#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/error.h"

namespace partita::hf {

// Above any real width or vocabulary, and low enough that products of two fit with room to spare.
inline constexpr int64_t kMaxWidth = 1 << 24;
inline constexpr int64_t kMaxLayers = 10'000;

// A family or a setting that is not built here, but that a converted graph may follow. The message
// has no remedy.
class NotBuiltIn : public InputError {
 public:
  using InputError::InputError;
};

// Python writes Infinity and NaN, which JSON lacks. They become {"__float__": "Infinity"} and so
// on, as transformers now writes them. Both throw InputError.
nlohmann::json ParseConfig(std::string_view text, const std::string& source);
nlohmann::json ReadConfig(const std::string& path);

// A config.json, or an object within one. A key that is absent takes the fallback, and so does one
// that is null or an empty object where transformers allows that. A value of the wrong kind throws
// InputError, naming the file and the key, and so does a key that seems to be an absent one
// misspelt.
class Config {
 public:
  explicit Config(std::string path);

  const std::string& path() const { return path_; }
  bool Has(const char* key) const { return Find(key) != nullptr; }
  bool IsNull(const char* key) const;

  bool Flag(const char* key, bool fallback) const;
  int64_t Integer(const char* key, int64_t fallback, int64_t least, int64_t most) const;
  int64_t Count(const char* key, int64_t fallback, int64_t most = kMaxWidth) const {
    return Integer(key, fallback, 1, most);
  }
  // With no fallback, the key is required.
  double Positive(const char* key, std::optional<double> fallback) const;
  // In these two, null means that there is none, whatever the fallback.
  std::optional<int64_t> IntegerOrNull(const char* key, std::optional<int64_t> fallback,
                                       int64_t least, int64_t most) const;
  std::optional<double> PositiveOrNull(const char* key, std::optional<double> fallback) const;
  // A required list of `count` numbers.
  std::vector<double> Positives(const char* key, size_t count) const;
  double NotNegative(const char* key, double fallback) const;
  // From 0 up to but not including 1.
  double Rate(const char* key, double fallback) const;
  std::string Text(const char* key, std::string_view fallback) const;
  std::vector<std::string> Texts(const char* key) const;
  std::vector<int64_t> Integers(const char* key) const;
  // Empty if the key is absent.
  Config Section(const char* key) const;
  // The same, but an absent one has the keys of a JSON text.
  Config Section(const char* key, std::string_view fallback) const;
  // With the keys of `other` in place of its own. Messages name `other`, unless that is empty.
  Config UpdatedBy(const Config& other) const;

  [[noreturn]] void Refuse(const char* key, std::string_view remedy) const;
  // For a setting that changes the model in a way that is not built here. Throws NotBuiltIn.
  [[noreturn]] void RefuseAsLacking(
      const char* key, std::string_view reason = "partita does not build that itself") const;

 private:
  // Such as `config.json: "n_head" is 0`.
  std::string Quote(const char* key) const;
  const nlohmann::json* Find(const char* key) const;
  // Gives the fallback of an absent key, unless another key looks meant for it and differs.
  nlohmann::json Default(const char* key, nlohmann::json fallback) const;
  bool MeansNone(const char* key, bool has_fallback) const;
  double Number(const char* key, double fallback) const;

  std::string path_;
  std::string section_;  // Such as "rope_scaling.".
  std::shared_ptr<const nlohmann::json> values_;
};

}  // namespace partita::hf
