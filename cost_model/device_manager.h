#pragma once

#include <optional>
#include <vector>

#include "graph/mesh.h"

namespace partita {

// Ranks that run a part of the model together.
struct Stage {
  std::vector<int> ranks;  // The mesh's members, in order.
  Mesh mesh;

  // The ranks that differ from a member only along `axes`.
  std::vector<int> Group(int member, AxisSet axes) const;
};

// A job's ranks in stages, which may be of unequal size. A rank is in at most one.
class DeviceManager {
 public:
  struct Place {
    int stage = 0;
    int member = 0;
  };

  DeviceManager() = default;
  // Throws InputError if a rank is named twice, or a mesh is not of its stage's size.
  explicit DeviceManager(std::vector<Stage> stages);

  // Deals `ranks` out in order, to stages whose meshes have one axis.
  static DeviceManager Divide(const std::vector<int>& ranks, const std::vector<int>& stage_sizes);

  const std::vector<Stage>& stages() const { return stages_; }
  std::optional<Place> PlaceOf(int rank) const;
  // The ranks that differ from `rank` only along one axis of its stage's mesh.
  std::vector<int> Group(int rank, int axis) const;

 private:
  std::vector<Stage> stages_;
};

// 0 to count - 1, from `first`.
std::vector<int> RankRange(int count, int first = 0);

// The mesh of one axis, or of none for one rank.
Mesh LineOf(int ranks);

}  // namespace partita
