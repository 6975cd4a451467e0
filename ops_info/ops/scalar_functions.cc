#include "ops_info/ops/scalar_functions.h"

#include <algorithm>
#include <array>

namespace partita {
namespace {

#define PARTITA_NAME(name) std::string_view(#name),
constexpr std::array kNames = {PARTITA_SCALAR_OPS(PARTITA_NAME)};
#undef PARTITA_NAME

}  // namespace

std::string_view NameOf(ScalarOp op) { return kNames[static_cast<size_t>(op)]; }

std::optional<ScalarOp> ScalarOpNamed(std::string_view name) {
  const auto found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<ScalarOp>(found - kNames.begin());
}

}  // namespace partita
