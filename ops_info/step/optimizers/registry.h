#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>

// For each X(Name) there is an OptimizerKind::kName, and a file here that defines NameOptimizer().
// clang-format off
#define PARTITA_OPTIMIZERS(X) \
  X(Sgd)                      \
  X(AdamW)                    \
  X(Muon)
// clang-format on

namespace partita {

class OptimizerInfo;

enum class OptimizerKind : uint8_t {
#define PARTITA_ENUMERATOR(name) k##name,
  PARTITA_OPTIMIZERS(PARTITA_ENUMERATOR)
#undef PARTITA_ENUMERATOR
};

#define PARTITA_DECLARE(name) const OptimizerInfo& name##Optimizer();
PARTITA_OPTIMIZERS(PARTITA_DECLARE)
#undef PARTITA_DECLARE

const OptimizerInfo& InfoOf(OptimizerKind kind);

// Such as "adamw".
std::string NameOfOptimizer(OptimizerKind kind);
std::map<std::string, OptimizerKind> OptimizersByName();

// Parameters that are updated by one optimizer, with the same settings.
struct ParameterGroup {
  OptimizerKind optimizer = OptimizerKind::kAdamW;
  bool has_momentum = false;
  bool decays = true;

  auto operator<=>(const ParameterGroup&) const = default;
};

}  // namespace partita
