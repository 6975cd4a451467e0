#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "frontend/hf/config.h"
#include "frontend/hf/families.h"

namespace partita::hf {

// A token chooses only among the experts of its best groups.
struct ExpertGroups {
  int64_t count = 1;
  int64_t chosen = 1;
  int64_t judged_by = 1;  // A group's merit is the sum of this many of its best experts'.
};

// gpt-oss's activation: (up + 1) * gate * sigmoid(slope * gate), with both within a limit.
struct ExpertClamp {
  double limit = 0;
  double slope = 0;
};

// What a config says of its routed layers.
struct RoutingSettings {
  std::vector<bool> is_routed;  // For each layer.
  int64_t experts = 0;
  int64_t chosen = 0;
  int64_t inner_width = 0;
  int64_t shared_width = 0;  // Of all shared experts, as one MLP.
  std::optional<ExpertGroups> groups;
  bool normalizes = true;  // A token's gates, to a sum of 1.
  double scale = 1;        // Of the gates, after that.
  std::optional<ExpertClamp> clamp;
  double jitter = 0;
  double balance_loss = 0;
  std::vector<std::string> warnings;

  // For the fingerprint: what the parameters' shapes do not show.
  std::string Identity() const;
};

// Nothing if no layer is routed. `inner_width` is a dense layer's. Throws InputError, naming the
// key.
std::optional<RoutingSettings> ReadRoutingSettings(const RoutingTraits& traits,
                                                   const Config& config, int64_t layers,
                                                   int64_t inner_width);

}  // namespace partita::hf
