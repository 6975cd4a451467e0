#include "frontend/lora/peft_config.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>
#include <utility>

#include "frontend/lora/linear_layers.h"
#include "frontend/lora/module_pattern.h"
#include "io/file.h"
#include "io/hub_cache.h"
#include "io/json.h"

namespace partita::lora {
namespace {

using Json = nlohmann::json;
using Names = std::set<std::string>;

constexpr int64_t kMostConfigBytes = 16 << 20;
constexpr size_t kMostPatterns = 1 << 14;
constexpr double kMostAlpha = 1e9;
constexpr const char* kCausalTask = "CAUSAL_LM";

// These change nothing in an adapter that has been made. PEFT takes "fan_in_fan_out" from the
// layers, whatever the config says.
constexpr auto kIdleKeys = std::to_array<std::string_view>(
    {"astra_config", "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config",
     "fan_in_fan_out", "inference_mode", "loftq_config", "lora_ga_config", "megatron_core",
     "peft_version", "qalora_group_size", "revision"});
// Even an empty object switches these on.
constexpr auto kVariantKeys = std::to_array<std::string_view>(
    {"arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"});

bool IsEmptyText(const Json& value) {
  return value.is_string() && value.get<std::string>().empty();
}

bool IsOff(const std::string& key, const Json& value) {
  if (value.is_object()) return value.empty() && std::ranges::count(kVariantKeys, key) == 0;
  return value.is_null() || value == false || IsEmptyText(value) ||
         (value.is_array() && value.empty());
}

// Whether one of the names is what follows one of the module's dots.
bool EndsInAny(const std::string& module, const Names& names) {
  for (size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1)) {
    if (names.contains(module.substr(dot + 1))) return true;
  }
  return false;
}

class ConfigReader {
 public:
  explicit ConfigReader(std::string path)
      : path_(std::move(path)),
        text_(ReadTextFile(path_, kMostConfigBytes)),
        values_(ParseJsonObject(text_, path_)) {}

  PeftConfig Read(const Model& model) {
    if (Get("peft_type") != "LORA") Refuse("peft_type", "partita trains only \"LORA\"");
    const Json task = Get("task_type");
    if (model.reach == AttentionReach::kCausal && !task.is_null() && task != kCausalTask)
      Refuse("task_type", "the model is for \"CAUSAL_LM\"");
    if (Get("bias", "none") != "none") Refuse("bias", "partita follows only \"none\"");
    const Json start = Get("init_lora_weights", true);
    if (!start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal") {
      Refuse("init_lora_weights",
             "that changes the base or how it trains, which partita does not follow");
    }
    const Json dropout = Get("lora_dropout", 0);
    if (!dropout.is_number() || dropout < 0 || dropout >= 1)
      Refuse("lora_dropout", "it must be at least 0 and below 1");
    const Json stabilized = Get("use_rslora", false);
    if (!stabilized.is_boolean()) Refuse("use_rslora", "it must be true or false");
    PeftConfig config{Targets(), ByModule("r", "rank_pattern", &ConfigReader::Rank),
                      ByModule("lora_alpha", "alpha_pattern", &ConfigReader::Alpha),
                      dropout.get<double>(), stabilized.get<bool>()};
    for (const auto& [key, value] : values_.items()) {
      if (!read_.contains(key) && std::ranges::count(kIdleKeys, key) == 0 && !IsOff(key, value))
        Refuse(key,
               "partita does not follow that. Merge the adapter with PEFT, and tune the result");
    }
    return config;
  }

 private:
  Json Get(const std::string& key, const Json& fallback = nullptr) {
    read_.insert(key);
    return values_.contains(key) ? values_.at(key) : fallback;
  }

  std::string SourceOf(const std::string& key) const {
    return fmt::format("{}: {:.80?}", path_, key);
  }

  [[noreturn]] void Refuse(const std::string& key, std::string_view remedy) const {
    throw InputError("{} is {}; {}", SourceOf(key),
                     values_.contains(key) ? Describe(values_.at(key)) : "not set", remedy);
  }

  // A single value stands for a list of one.
  std::vector<Json> ListOf(const std::string& key, bool (Json::*is_right)() const noexcept,
                           const char* kind) {
    const Json value = Get(key);
    if (value.is_null() || IsEmptyText(value)) return {};
    std::vector<Json> list =
        value.is_array() ? value.get<std::vector<Json>>() : std::vector<Json>(1, value);
    if (!std::ranges::all_of(list, is_right)) Refuse(key, fmt::format("it must hold {}", kind));
    return list;
  }

  Names NamesOf(const std::string& key) {
    Names names;
    for (const Json& name : ListOf(key, &Json::is_string, "strings"))
      names.insert(name.get<std::string>());
    return names;
  }

  ModuleTest Excluded() {
    const Json value = Get("exclude_modules");
    if (value.is_string())
      return MatchesRegex(value.get<std::string>(), SourceOf("exclude_modules"));
    return [names = NamesOf("exclude_modules")](const std::string& module) {
      return names.contains(module) || EndsInAny(module, names);
    };
  }

  // A module's layer is the first number that follows a name of "layers_pattern".
  ModuleTest InChosenLayers() {
    std::vector<Json> holders = ListOf("layers_pattern", &Json::is_string, "strings");
    const std::vector<Json> layers =
        ListOf("layers_to_transform", &Json::is_number_unsigned, "layers' numbers");
    if (layers.empty()) return [](const std::string&) { return true; };
    std::vector<ModuleTest> leads_to_number;
    for (const Json& holder : holders) {
      leads_to_number.push_back(
          MatchesRegex(R"((.*\.)?)" + holder.get<std::string>(), SourceOf("layers_pattern")));
    }
    if (holders.empty()) leads_to_number.push_back(MatchesRegex(R"(.*\.[^.]*)", path_));
    Names numbers;
    for (const Json& layer : layers) numbers.insert(layer.dump());
    return [=](const std::string& module) {
      for (const ModuleTest& leads : leads_to_number) {
        for (size_t dot = module.find('.'); dot != std::string::npos;
             dot = module.find('.', dot + 1)) {
          const size_t end = module.find_first_not_of("0123456789", dot + 1);
          if (end == std::string::npos || end == dot + 1 || module[end] != '.') continue;
          if (leads(module.substr(0, dot)))
            return numbers.contains(module.substr(dot + 1, end - dot - 1));
        }
      }
      return false;
    };
  }

  std::function<bool(const std::string&, bool)> Targets() {
    const Json value = Get("target_modules");
    const Names names = NamesOf("target_modules");
    if (names.empty()) Refuse("target_modules", "it must name the adapted modules");
    const ModuleTest excluded = Excluded();
    const ModuleTest in_layers = InChosenLayers();
    if (value.is_string() && strcasecmp(names.begin()->c_str(), "all-linear") == 0)
      return
          [=](const std::string& module, bool is_usual) { return is_usual && !excluded(module); };
    const ModuleTest included =
        value.is_string()
            ? MatchesRegex(*names.begin(), SourceOf("target_modules"))
            : ModuleTest([=](const std::string& module) {
                return names.contains(module) || (EndsInAny(module, names) && in_layers(module));
              });
    return [=](const std::string& module, bool) { return !excluded(module) && included(module); };
  }

  int64_t Rank(const std::string& key, const Json& value) const {
    if (!value.is_number_integer() || value < 1 || value > kMostRank)
      Refuse(key, fmt::format("a rank must be a whole number from 1 to {}", kMostRank));
    return value.get<int64_t>();
  }

  double Alpha(const std::string& key, const Json& value) const {
    if (!value.is_number() || std::abs(value.get<double>()) > kMostAlpha)
      Refuse(key, fmt::format("an alpha must be a number up to {:g}", kMostAlpha));
    return value.get<double>();
  }

  // The keys of an object in the file's order, which the parsed form loses.
  std::vector<std::string> KeysInOrder(const std::string& key) const {
    std::vector<std::string> keys;
    bool is_inside = false;
    const auto note = [&](int depth, Json::parse_event_t event, Json& parsed) {
      if (event != Json::parse_event_t::key) return true;
      if (depth == 1) is_inside = parsed == key;
      if (depth == 1 && is_inside) keys.clear();  // Of two with one name, the last counts.
      if (depth == 2 && is_inside) keys.push_back(parsed.get<std::string>());
      return false;
    };
    std::ignore = Json::parse(text_, note, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    return keys;
  }

  // The first pattern that matches the end of a module's name gives its value. Both default to 8.
  template <typename T>
  std::function<T(const std::string&)> ByModule(const std::string& key,
                                                const std::string& patterns_key,
                                                T (ConfigReader::*checked)(const std::string&,
                                                                           const Json&) const) {
    const T usual = (this->*checked)(key, Get(key, 8));
    const Json given = Get(patterns_key);
    if ((!given.is_null() && !given.is_object()) || given.size() > kMostPatterns)
      Refuse(patterns_key, fmt::format("it must be an object of up to {} keys", kMostPatterns));
    std::vector<std::pair<ModuleTest, T>> patterns;
    for (const std::string& pattern : KeysInOrder(patterns_key)) {
      patterns.emplace_back(
          MatchesRegex(fmt::format(R"((.*\.)?({}))", pattern), SourceOf(patterns_key)),
          (this->*checked)(patterns_key, given.at(pattern)));
    }
    return [=](const std::string& module) {
      for (const auto& [matches, value] : patterns) {
        if (matches(module)) return value;
      }
      return usual;
    };
  }

  const std::string path_;
  const std::string text_;
  const Json values_;
  Names read_;
};

Json NumberOf(double value) {
  return value == std::floor(value) ? Json(static_cast<int64_t>(value)) : Json(value);
}

// A key of "rank_pattern" or "alpha_pattern" for this module alone.
std::string PatternOf(const std::string& module) {
  std::string pattern = "^";
  for (const char c : module) {
    if (std::string_view(R"(\.^$*+?()[]{}|)").find(c) != std::string_view::npos) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

}  // namespace

PeftConfig ReadPeftConfig(const std::string& path, const Model& model) {
  return ConfigReader(path).Read(model);
}

// It has only keys that PEFT has had for long, so that older versions open it too.
std::string PeftConfigText(const Adapters& adapters, const std::string& base_path) {
  const Adapter& first = adapters.all[0];
  Json config = {{"peft_type", "LORA"},
                 {"task_type", nullptr},
                 {"base_model_name_or_path", nullptr},
                 {"inference_mode", true},
                 {"r", first.rank},
                 {"lora_alpha", NumberOf(first.alpha)},
                 {"lora_dropout", adapters.dropout},
                 {"use_rslora", adapters.rank_stabilized},
                 {"bias", "none"},
                 {"fan_in_fan_out", first.layer.has_inputs_first},
                 {"rank_pattern", Json::object()},
                 {"alpha_pattern", Json::object()}};
  // Only a frontend that knows transformers' model knows its head.
  if (!adapters.base.linear_layers.empty()) config["task_type"] = kCausalTask;
  if (!base_path.empty()) config["base_model_name_or_path"] = base_path;
  // A path in this user's cache would mean nothing to whoever gets the adapter.
  if (const std::optional<HubModel> base = HubModelAt(base_path)) {
    config["base_model_name_or_path"] = base->name;
    config["revision"] = base->revision;
  }
  Names modules;
  for (const auto& [layer, rank, alpha] : adapters.all) {
    modules.insert(layer.module);
    if (rank != first.rank) config["rank_pattern"][PatternOf(layer.module)] = rank;
    if (alpha != first.alpha) config["alpha_pattern"][PatternOf(layer.module)] = NumberOf(alpha);
  }
  config["target_modules"] = modules;
  for (const LinearLayer& layer : FindLinearLayers(adapters.base)) {
    if (!modules.contains(layer.module) && EndsInAny(layer.module, modules))
      config["exclude_modules"].push_back(layer.module);
  }
  return config.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace partita::lora
