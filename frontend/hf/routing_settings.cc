#include "frontend/hf/routing_settings.h"

#include <algorithm>

#include "graph/error.h"

namespace partita::hf {
namespace {

constexpr int64_t kMaxExperts = 8192;  // So that the elements of a stack of them can be counted.

std::vector<bool> FindRoutedLayers(const RoutingTraits& traits, const Config& config,
                                   int64_t layers) {
  std::vector<bool> is_routed(layers, true);
  if (traits.layers == RoutedLayers::kAfterDenseOnes) {
    const int64_t dense =
        config.Integer("first_k_dense_replace", traits.dense_layers, 0, kMaxLayers);
    std::fill_n(is_routed.begin(), std::min(dense, layers), false);
  }
  if (traits.layers == RoutedLayers::kByStepUnlessListed) {
    const int64_t step = config.Count("decoder_sparse_step", 1, kMaxLayers);
    for (int64_t layer = 0; layer < layers; ++layer) is_routed[layer] = (layer + 1) % step == 0;
    for (const int64_t layer : config.Integers("mlp_only_layers")) {
      if (layer >= 0 && layer < layers) is_routed[layer] = false;
    }
  }
  return is_routed;
}

// DeepSeek's own code reads these keys. transformers builds only what the published models have.
void RequirePublishedRouter(const RoutingTraits& traits, const Config& config) {
  const auto require = [&](const char* key, std::string_view published) {
    if (config.Text(key, published) != published)
      config.Refuse(key, fmt::format("this family has only \"{}\", as in transformers", published));
  };
  require("scoring_func", traits.scores_by_sigmoid ? "sigmoid" : "softmax");
  if (traits.grouping == Grouping::kByBestTwo) require("topk_method", "noaux_tc");
  if (config.Count("moe_layer_freq", 1) != 1)
    config.Refuse("moe_layer_freq", "this family has only 1, as in transformers");
}

std::optional<ExpertGroups> ReadGroups(const RoutingTraits& traits, const Config& config,
                                       const RoutingSettings& routing) {
  if (traits.grouping == Grouping::kNone) return std::nullopt;
  if (traits.grouping == Grouping::kByBestIfSwitchedOn) {
    const std::string method = config.Text("topk_method", "greedy");
    if (method == "greedy") return std::nullopt;
    if (method != "group_limited_greedy")
      config.Refuse("topk_method", "partita builds greedy and group_limited_greedy");
  }
  ExpertGroups groups{.count = config.Count("n_group", traits.groups, routing.experts),
                      .judged_by = traits.grouping == Grouping::kByBestTwo ? 2 : 1};
  groups.chosen = config.Count("topk_group", traits.chosen_groups, groups.count);
  if (routing.experts % groups.count != 0) {
    config.Refuse("n_group",
                  fmt::format("{} groups do not divide {} experts", groups.count, routing.experts));
  }
  if (groups.chosen == groups.count) return std::nullopt;
  const int64_t size = routing.experts / groups.count;
  if (size < groups.judged_by)
    config.Refuse("n_group", "a group is judged by its two best experts, so it needs two");
  if (groups.chosen * size < routing.chosen) {
    config.Refuse("topk_group", fmt::format("those groups have {} experts, and a token chooses {}",
                                            groups.chosen * size, routing.chosen));
  }
  return groups;
}

void ReadGates(const RoutingTraits& traits, const Config& config, RoutingSettings& routing) {
  const char* key = "norm_topk_prob";
  const auto is_set = [&](bool fallback) {
    return !config.IsNull(key) && config.Flag(key, fallback);
  };
  switch (traits.normalizing) {
    case Normalizing::kAlways: break;
    case Normalizing::kIfSwitchedOn: routing.normalizes = is_set(false); break;
    case Normalizing::kUnlessSwitchedOff: routing.normalizes = is_set(true); break;
    case Normalizing::kNever:
      routing.normalizes = false;
      if (is_set(false)) {
        routing.warnings.emplace_back(
            "\"norm_topk_prob\" is true, but as in transformers, this family does not read it");
      }
      break;
  }
  if (traits.scale) routing.scale = config.Positive("routed_scaling_factor", traits.scale);
}

}  // namespace

std::string RoutingSettings::Identity() const {
  std::string identity =
      fmt::format("{} experts, normalized {} times {}", chosen, normalizes, scale);
  if (groups) identity += fmt::format(" in {} of {} groups", groups->chosen, groups->count);
  if (clamp) identity += fmt::format(" within {} at slope {}", clamp->limit, clamp->slope);
  return identity;
}

std::optional<RoutingSettings> ReadRoutingSettings(const RoutingTraits& traits,
                                                   const Config& config, int64_t layers,
                                                   int64_t inner_width) {
  if (traits.layers == RoutedLayers::kNone) return std::nullopt;
  RoutingSettings routing{FindRoutedLayers(traits, config, layers)};
  const char* experts_key =
      config.Has(traits.other_experts_key) ? traits.other_experts_key : traits.experts_key;
  const int64_t least = traits.layers == RoutedLayers::kByStepUnlessListed ? 0 : 1;
  routing.experts = config.Integer(experts_key, traits.experts, least, kMaxExperts);
  if (routing.experts == 0 || std::ranges::count(routing.is_routed, true) == 0) return std::nullopt;

  if (traits.layers == RoutedLayers::kAfterDenseOnes) RequirePublishedRouter(traits, config);
  routing.chosen = config.Count("num_experts_per_tok", traits.chosen, routing.experts);
  routing.inner_width =
      traits.inner_width ? config.Count("moe_intermediate_size", *traits.inner_width) : inner_width;
  if (traits.shared_experts) {
    routing.shared_width =
        routing.inner_width * config.Integer("n_shared_experts", *traits.shared_experts, 0,
                                             kMaxWidth / routing.inner_width);
  }
  routing.groups = ReadGroups(traits, config, routing);
  ReadGates(traits, config, routing);
  if (traits.clamps) {
    routing.clamp =
        ExpertClamp{config.Positive("swiglu_limit", 7), config.Positive("swiglu_alpha", 1.702)};
  }
  if (traits.may_jitter) routing.jitter = config.NotNegative("router_jitter_noise", 0);
  if (config.Flag("output_router_logits", false))
    routing.balance_loss = config.NotNegative("router_aux_loss_coef", traits.balance_loss);
  return routing;
}

}  // namespace partita::hf
