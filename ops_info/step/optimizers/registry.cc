#include "ops_info/step/optimizers/registry.h"

#include <array>

#include "ops_info/step/optimizers/optimizer_info.h"

namespace partita {
namespace {

#define PARTITA_ENTRY(name) &name##Optimizer,
constexpr std::array kInfos = {PARTITA_OPTIMIZERS(PARTITA_ENTRY)};
#undef PARTITA_ENTRY

}  // namespace

const OptimizerInfo& InfoOf(OptimizerKind kind) { return kInfos.at(static_cast<size_t>(kind))(); }

std::string NameOfOptimizer(OptimizerKind kind) { return std::string(InfoOf(kind).Name()); }

std::map<std::string, OptimizerKind> OptimizersByName() {
  std::map<std::string, OptimizerKind> kinds;
  for (size_t i = 0; i < kInfos.size(); ++i)
    kinds.emplace(kInfos[i]().Name(), static_cast<OptimizerKind>(i));
  return kinds;
}

}  // namespace partita
