#include "planner/restrictions.h"

namespace partita {

ParameterLayouts ShardParameter(const FactoredType& type, Layout use, Sharding sharding,
                                const Site& site) {
  const Layout whole = use.WithoutPartial();
  ParameterLayouts layouts{use, whole, use, whole};
  for (int axis = 0; axis < site.mesh.axes() && sharding.level > 0; ++axis) {
    if (!(sharding.axes & Only(axis)) || whole.At(axis) >= 0 || type.factors.empty()) continue;
    // The outermost factor's shards need no packing, so another must be clearly more even.
    constexpr double kClearly = 0.95;
    int best = 0;
    const auto bytes = [&](int f) { return LocalBytes(type, layouts.state.With(axis, f), site); };
    for (int f = 1; f < std::ssize(type.factors); ++f) {
      if (bytes(f) < kClearly * bytes(best)) best = f;
    }
    layouts.state = layouts.state.With(axis, best);
    if (sharding.level >= 2) layouts.gradient = layouts.gradient.With(axis, best);
  }
  if (sharding.level >= 3) layouts.storage = layouts.state;
  return layouts;
}

}  // namespace partita
