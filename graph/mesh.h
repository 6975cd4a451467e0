#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace partita {

// A set of mesh axes, one bit for each.
using AxisSet = uint32_t;
constexpr AxisSet Only(int axis) { return AxisSet{1} << axis; }

inline constexpr int kMaxAxes = 5;

// Arranges a stage's ranks along axes, the last of them innermost. A member is a rank's place in
// its stage. One rank has no axes.
class Mesh {
 public:
  Mesh() = default;
  explicit Mesh(std::vector<int> shape);

  const std::vector<int>& shape() const { return shape_; }
  int axes() const { return shape_.size(); }
  AxisSet all_axes() const { return Only(axes()) - 1; }
  int size() const { return SizeAlong(all_axes()); }
  int SizeAlong(AxisSet axes) const;

  int Coordinate(int member, int axis) const;
  // The members that differ from `member` only along `axes`, in ascending order.
  std::vector<int> Group(int member, AxisSet axes) const;
  // The place of `member` in that group.
  int PlaceInGroup(int member, AxisSet axes) const;

  auto operator<=>(const Mesh&) const = default;

 private:
  int Stride(int axis) const;

  std::vector<int> shape_;
};

// Every mesh of `size` ranks with exactly `axes` axes, each of at least 2.
std::vector<Mesh> MeshesOf(int size, int axes);

// Such as "2 x 4".
std::string ToString(const Mesh& mesh);

}  // namespace partita
