#include "graph/mesh.h"

#include <fmt/ranges.h>

#include <utility>

#include "graph/error.h"

namespace partita {

Mesh::Mesh(std::vector<int> shape) : shape_(std::move(shape)) {
  PARTITA_CHECK(shape_.size() <= kMaxAxes);
}

int Mesh::SizeAlong(AxisSet axes) const {
  int size = 1;
  for (int axis = 0; axis < this->axes(); ++axis) {
    if (axes & Only(axis)) size *= shape_[axis];
  }
  return size;
}

int Mesh::Stride(int axis) const { return SizeAlong(~(Only(axis + 1) - 1)); }

int Mesh::Coordinate(int member, int axis) const { return member / Stride(axis) % shape_[axis]; }

std::vector<int> Mesh::Group(int member, AxisSet axes) const {
  std::vector<int> group = {member};
  for (int axis = 0; axis < this->axes(); ++axis) {
    if (!(axes & Only(axis))) continue;
    const int stride = Stride(axis);
    const int own = Coordinate(member, axis);
    std::vector<int> grown;
    for (const int outer : group) {
      for (int i = 0; i < shape_[axis]; ++i) grown.push_back(outer + (i - own) * stride);
    }
    group = std::move(grown);
  }
  return group;
}

int Mesh::PlaceInGroup(int member, AxisSet axes) const {
  int place = 0;
  for (int axis = 0; axis < this->axes(); ++axis) {
    if (axes & Only(axis)) place = place * shape_[axis] + Coordinate(member, axis);
  }
  return place;
}

std::vector<Mesh> MeshesOf(int size, int axes) {
  if (axes == 0) return size == 1 ? std::vector<Mesh>(1) : std::vector<Mesh>();
  std::vector<Mesh> meshes;
  for (int inner = axes == 1 ? std::max(size, 2) : 2; inner <= size; ++inner) {
    if (size % inner != 0) continue;
    for (const Mesh& outer : MeshesOf(size / inner, axes - 1)) {
      std::vector<int> shape = outer.shape();
      shape.push_back(inner);
      meshes.emplace_back(std::move(shape));
    }
  }
  return meshes;
}

std::string ToString(const Mesh& mesh) {
  return mesh.axes() == 0 ? "1" : fmt::format("{}", fmt::join(mesh.shape(), " x "));
}

}  // namespace partita
