#include "planner/result.h"

namespace partita {

std::optional<double> PlanResult::Gap() const {
  if (!table_seconds) return std::nullopt;
  return *table_seconds / *bound_seconds - 1;
}

}  // namespace partita
