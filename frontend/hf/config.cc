#include "frontend/hf/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "graph/error.h"
#include "io/file.h"
#include "io/json.h"
#include "io/suggestion.h"

namespace partita::hf {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxConfigBytes = 16 << 20;

// The keys for which transformers takes None to mean that they are not set.
constexpr auto kMayBeNull = std::to_array<std::string_view>({"add_cross_attention",
                                                             "architectures",
                                                             "attention_dropout",
                                                             "attention_factor",
                                                             "auto_map",
                                                             "beta_fast",
                                                             "beta_slow",
                                                             "factor",
                                                             "full_attention",
                                                             "head_dim",
                                                             "is_causal",
                                                             "is_encoder_decoder",
                                                             "layer_types",
                                                             "mlp_only_layers",
                                                             "mscale",
                                                             "mscale_all_dim",
                                                             "n_inner",
                                                             "num_key_value_heads",
                                                             "original_max_position_embeddings",
                                                             "pad_token_id",
                                                             "partial_rotary_factor",
                                                             "per_layer_config",
                                                             "pruned_heads",
                                                             "quantization_config",
                                                             "rope_interleaved",
                                                             "rope_parameters",
                                                             "rope_scaling",
                                                             "sliding_attention",
                                                             "sliding_window",
                                                             "text_config",
                                                             "use_bidirectional_attention"});

using Names = std::vector<std::string_view>;

// What other families and trainers call one setting. None of them stands in for another here.
const std::vector<Names>& Synonyms() {
  static const std::vector<Names> synonyms = {
      {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "layers", "n_blocks", "depth"},
      {"hidden_size", "n_embd", "n_embed", "d_model", "dim", "hidden_dim", "embed_dim", "model_dim",
       "embedding_size"},
      {"num_attention_heads", "n_head", "n_heads", "num_heads", "heads", "attention_heads"},
      {"num_key_value_heads", "n_kv_heads", "num_kv_heads", "kv_heads", "n_head_kv",
       "num_query_groups"},
      {"intermediate_size", "n_inner", "ffn_dim", "d_ff", "ffn_hidden_size", "intermediate_dim",
       "mlp_dim"},
      {"head_dim", "head_size", "kv_channels"},
      {"max_position_embeddings", "n_positions", "n_ctx", "block_size", "max_seq_len",
       "context_length"},
      {"vocab_size", "n_vocab", "vocab", "vocabulary_size"},
      {"rms_norm_eps", "layer_norm_epsilon", "rms_norm_epsilon", "layer_norm_eps", "norm_eps"},
      {"hidden_act", "activation_function", "hidden_activation", "activation"},
      {"tie_word_embeddings", "tie_embeddings", "tie_weights"},
      {"rope_theta", "rope_base", "rotary_base"},
      {"num_local_experts", "num_experts", "n_routed_experts", "n_experts", "moe_num_experts"},
      {"num_experts_per_tok", "experts_per_token", "num_selected_experts", "moe_top_k",
       "moe_router_topk"},
      {"moe_intermediate_size", "moe_inter_dim", "moe_ffn_hidden_size"}};
  return synonyms;
}

bool StandsFor(std::string_view typed, std::string_view key) {
  const auto is_slip = [&](std::string_view name) { return IsSlipFor(typed, name); };
  for (const Names& names : Synonyms()) {
    if (std::ranges::count(names, key) > 0) return std::ranges::any_of(names, is_slip);
  }
  return is_slip(key);
}

// Real keys of latent attention, which differ by a letter.
bool AreNeighbours(std::string_view typed, std::string_view key) {
  const auto is_width = [](std::string_view name) {
    return name == "qk_nope_head_dim" || name == "qk_rope_head_dim";
  };
  return (is_width(typed) && is_width(key)) || (typed == "head_dim" && key == "v_head_dim");
}

}  // namespace

Json ParseConfig(std::string_view text, const std::string& source) {
  std::string strict;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string_view word;
    for (const std::string_view known : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.substr(i).starts_with(known)) word = known;
    }
    if (!word.empty()) {
      strict += fmt::format(R"({{"__float__": "{}"}})", word);
      i += word.size() - 1;
      continue;
    }
    strict += text[i];
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\' && i + 1 < text.size()) strict += text[++i];
  }
  return ParseJsonObject(strict, source);
}

Json ReadConfig(const std::string& path) {
  return ParseConfig(ReadTextFile(path, kMaxConfigBytes), path);
}

Config::Config(std::string path)
    : path_(std::move(path)), values_(std::make_shared<Json>(ReadConfig(path_))) {}

bool Config::IsNull(const char* key) const {
  return values_->contains(key) && values_->at(key).is_null();
}

bool Config::Flag(const char* key, bool fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return Default(key, fallback).get<bool>();
  if (!value->is_boolean()) Refuse(key, "it must be true or false");
  return value->get<bool>();
}

int64_t Config::Integer(const char* key, int64_t fallback, int64_t least, int64_t most) const {
  const double value = Number(key, fallback);
  if (value < least || value > most || value != std::floor(value)) {
    Refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return value;
}

double Config::Positive(const char* key, std::optional<double> fallback) const {
  const double value = Number(key, fallback.value_or(0));
  if (value <= 0) Refuse(key, "it must be a number above 0");
  return value;
}

std::optional<int64_t> Config::IntegerOrNull(const char* key, std::optional<int64_t> fallback,
                                             int64_t least, int64_t most) const {
  if (MeansNone(key, fallback.has_value())) return std::nullopt;
  return Integer(key, fallback.value_or(0), least, most);
}

std::optional<double> Config::PositiveOrNull(const char* key,
                                             std::optional<double> fallback) const {
  if (MeansNone(key, fallback.has_value())) return std::nullopt;
  return Positive(key, fallback);
}

std::vector<double> Config::Positives(const char* key, size_t count) const {
  const Json* value = Find(key);
  const auto is_positive = [](const Json& element) { return element.is_number() && element > 0; };
  if (value == nullptr || !value->is_array() || value->size() != count ||
      !std::ranges::all_of(*value, is_positive)) {
    Refuse(key, fmt::format("it must be a list of {} numbers above 0", count));
  }
  return value->get<std::vector<double>>();
}

double Config::NotNegative(const char* key, double fallback) const {
  const double value = Number(key, fallback);
  if (value < 0) Refuse(key, "it must not be negative");
  return value;
}

double Config::Rate(const char* key, double fallback) const {
  const double value = Number(key, fallback);
  if (value < 0 || value >= 1) Refuse(key, "it must be at least 0 and below 1");
  return value;
}

std::string Config::Text(const char* key, std::string_view fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return Default(key, fallback).get<std::string>();
  if (!value->is_string()) Refuse(key, "it must be a string");
  return value->get<std::string>();
}

std::vector<std::string> Config::Texts(const char* key) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) {
    Refuse(key, "it must be a list of strings");
  }
  return value->get<std::vector<std::string>>();
}

std::vector<int64_t> Config::Integers(const char* key) const {
  const Json* value = Find(key);
  if (value == nullptr) return Default(key, Json::array()).get<std::vector<int64_t>>();
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_number_integer)) {
    Refuse(key, "it must be a list of whole numbers");
  }
  return value->get<std::vector<int64_t>>();
}

Config Config::Section(const char* key) const {
  const Json* value = Find(key);
  if (value == nullptr) Default(key, Json::object());
  if (value != nullptr && !value->is_object()) Refuse(key, "it must be an object");
  Config section = *this;
  section.section_ += fmt::format("{}.", key);
  section.values_ = value != nullptr ? std::shared_ptr<const Json>(values_, value)
                                     : std::make_shared<const Json>();
  return section;
}

Config Config::Section(const char* key, std::string_view fallback) const {
  Config section = Section(key);
  if (!values_->contains(key) || IsNull(key))
    section.values_ = std::make_shared<const Json>(Json::parse(fallback));
  return section;
}

Config Config::UpdatedBy(const Config& other) const {
  if (other.values_->empty()) return *this;
  Json values = *values_;
  values.update(*other.values_);
  Config updated = other;
  updated.values_ = std::make_shared<const Json>(std::move(values));
  return updated;
}

void Config::Refuse(const char* key, std::string_view remedy) const {
  throw InputError("{}; {}", Quote(key), remedy);
}

void Config::RefuseAsLacking(const char* key, std::string_view reason) const {
  throw NotBuiltIn("{}; {}", Quote(key), reason);
}

std::string Config::Quote(const char* key) const {
  return fmt::format("{}: \"{}{}\" is {}", path_, section_, key,
                     values_->contains(key) ? Describe(values_->at(key)) : "not set");
}

Json Config::Default(const char* key, Json fallback) const {
  // A null asks for the default, beside whatever another family's key says.
  const bool is_null = values_->contains(key);
  for (const auto& [typed, value] : values_->items()) {
    if (typed == key || value.is_null() || value == fallback || AreNeighbours(typed, key)) continue;
    if (!(is_null ? IsSlipFor(typed, key) : StandsFor(typed, key))) continue;
    throw InputError(
        "{}: \"{}{:.80}\" is no setting of this model, and \"{}\" is not set, so it would take its "
        "default; did you mean \"{}\"? Rename it, or set both",
        path_, section_, typed, key, key);
  }
  return fallback;
}

const Json* Config::Find(const char* key) const {
  const auto found = values_->find(key);
  if (found == values_->end()) return nullptr;
  const bool is_blank = found->is_null() || (found->is_object() && found->empty());
  return is_blank && std::ranges::count(kMayBeNull, std::string_view(key)) > 0 ? nullptr : &*found;
}

bool Config::MeansNone(const char* key, bool has_fallback) const {
  if (IsNull(key)) return true;
  return !Has(key) && !has_fallback && Default(key, nullptr).is_null();
}

double Config::Number(const char* key, double fallback) const {
  const Json* value = Find(key);
  if (value == nullptr) return Default(key, fallback).get<double>();
  if (!value->is_number()) Refuse(key, "it must be a number");
  return value->get<double>();
}

}  // namespace partita::hf
