#include "frontend/lora/adapters.h"

#include <cmath>
#include <set>
#include <utility>

#include "frontend/same_values.h"
#include "frontend/weight_files.h"
#include "frontend/weights.h"

namespace partita {

std::string PeftName(const std::string& module, const char* part) {
  return fmt::format("base_model.model.{}.{}.weight", module, part);
}

std::string Adapter::DownName() const { return PeftName(layer.module, "lora_A"); }

std::string Adapter::UpName() const { return PeftName(layer.module, "lora_B"); }

double Adapters::ScaleOf(const Adapter& adapter) const {
  const double rank = adapter.rank;
  return adapter.alpha / (rank_stabilized ? std::sqrt(rank) : rank);
}

WeightReader WithAdapterWeights(const Model& model, WeightReader base, uint64_t seed) {
  if (!model.adapters) return base;
  const Adapters& adapters = *model.adapters;
  for (const auto& entry : adapters.stored_base) {
    const StoredArray& copy = entry.second;
    const auto read = [&](const Shard& shard) { return base(entry.first, shard); };
    if (HoldTheSame({copy.shape, read}, LazyTensorOf(copy))) continue;
    throw InputError("{}: its '{}' differs from the model's '{}'; give the adapter's own base",
                     copy.path, copy.name, entry.first);
  }
  std::set<std::string> names;
  for (const Adapter& adapter : adapters.all) names.insert({adapter.DownName(), adapter.UpName()});
  WeightReader own =
      adapters.stored.empty() ? RandomWeights(model, seed) : ReaderOf(adapters.stored);
  return [names = std::move(names), own = std::move(own), base = std::move(base)](
             const std::string& name, const Shard& shard) {
    return names.contains(name) ? own(name, shard) : base(name, shard);
  };
}

}  // namespace partita
