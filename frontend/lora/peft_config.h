#pragma once

// adapter_config.json, as PEFT 0.22 reads and writes it.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "frontend/lora/adapters.h"

namespace partita::lora {

inline constexpr int64_t kMostRank = 1 << 16;
inline constexpr double kDefaultAlpha = 8;

struct PeftConfig {
  // These three take a module's name. "all-linear" goes by `is_adapted_by_default`.
  std::function<bool(const std::string&, bool is_adapted_by_default)> targets;
  std::function<int64_t(const std::string&)> rank_of;
  std::function<double(const std::string&)> alpha_of;
  double dropout = 0;
  bool rank_stabilized = false;
};

// Throws InputError, naming the key, for any setting that partita does not follow.
PeftConfig ReadPeftConfig(const std::string& path, const Model& model);

// `base_path` is empty if no folder holds the base.
std::string PeftConfigText(const Adapters& adapters, const std::string& base_path);

}  // namespace partita::lora
