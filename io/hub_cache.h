#pragma once

#include <optional>
#include <string>

namespace partita {

struct HubModel {
  std::string name;  // Such as "Qwen/Qwen3-8B".
  std::string revision;
};

// The model that this folder holds, if it lies in huggingface_hub's cache.
std::optional<HubModel> HubModelAt(const std::string& folder);

}  // namespace partita
