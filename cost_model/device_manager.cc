#include "cost_model/device_manager.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/error.h"

namespace partita {

std::vector<int> Stage::Group(int member, AxisSet axes) const {
  std::vector<int> group = mesh.Group(member, axes);
  for (int& entry : group) entry = ranks[entry];
  return group;
}

DeviceManager::DeviceManager(std::vector<Stage> stages) : stages_(std::move(stages)) {
  std::vector<int> all;
  for (const Stage& stage : stages_) {
    if (stage.mesh.size() != std::ssize(stage.ranks)) {
      throw InputError("a stage of {} ranks cannot have a mesh of {}", stage.ranks.size(),
                       ToString(stage.mesh));
    }
    all.insert(all.end(), stage.ranks.begin(), stage.ranks.end());
  }
  std::ranges::sort(all);
  const auto twice = std::ranges::adjacent_find(all);
  if (twice != all.end()) throw InputError("rank {} is named twice", *twice);
}

DeviceManager DeviceManager::Divide(const std::vector<int>& ranks,
                                    const std::vector<int>& stage_sizes) {
  if (std::reduce(stage_sizes.begin(), stage_sizes.end()) != std::ssize(ranks) ||
      std::ranges::any_of(stage_sizes, [](int size) { return size < 1; })) {
    throw InputError("the stages' sizes must be positive and add up to {} ranks", ranks.size());
  }
  std::vector<Stage> stages;
  auto next = ranks.begin();
  for (const int size : stage_sizes) {
    stages.push_back({{next, next + size}, LineOf(size)});
    next += size;
  }
  return DeviceManager(std::move(stages));
}

std::optional<DeviceManager::Place> DeviceManager::PlaceOf(int rank) const {
  for (int s = 0; s < std::ssize(stages_); ++s) {
    const std::vector<int>& ranks = stages_[s].ranks;
    const auto found = std::ranges::find(ranks, rank);
    if (found != ranks.end()) return Place{s, static_cast<int>(found - ranks.begin())};
  }
  return std::nullopt;
}

std::vector<int> DeviceManager::Group(int rank, int axis) const {
  const std::optional<Place> place = PlaceOf(rank);
  PARTITA_CHECK(place.has_value());
  return stages_[place->stage].Group(place->member, Only(axis));
}

std::vector<int> RankRange(int count, int first) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

Mesh LineOf(int ranks) { return ranks == 1 ? Mesh() : Mesh({ranks}); }

}  // namespace partita
