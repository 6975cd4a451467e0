#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/mesh.h"
#include "graph/shape.h"
#include "graph/shard.h"

namespace partita {

// What a factor is to the model as a whole.
enum class Role : uint8_t {
  kOther,
  kBatch,
  kSequence,
  kModel,    // A factor of a weight that no operator needs whole: heads, channels, the vocabulary.
  kExperts,  // The routed experts, whose weights are stacked along it.
};

// A tensor's type with its dimensions taken apart into factors, none of extent 1.
struct FactoredType {
  struct Factor {
    int64_t extent = 1;
    int dim = 0;
    Role role = Role::kOther;

    auto operator<=>(const Factor&) const = default;
  };

  DType dtype = DType::kFloat32;
  int rank = 0;
  std::vector<Factor> factors;  // Outermost first.

  // One factor for each dimension.
  static FactoredType Of(const TensorType& type);
  FactoredType As(DType other) const { return {other, rank, factors}; }
  bool Has(Role role) const;

  auto operator<=>(const FactoredType&) const = default;
};

// For each mesh axis: the factor that it splits, or replicated, or partial. The factors are a
// tensor's, or in a strategy an operator's. Axes on one factor have an order: each divides the
// pieces that the ones before it left. The default layout is replicated everywhere.
class Layout {
 public:
  static constexpr int kReplicated = -1;
  static constexpr int kPartial = -2;
  static constexpr int kMaxFactors = 30;

  // A factor, kReplicated or kPartial.
  int At(int axis) const;
  // The axes that split `factor`, outermost first.
  std::vector<int> AxesOf(int factor) const;
  bool IsInnermost(int axis) const;
  AxisSet SplitAxes() const;
  AxisSet PartialAxes() const;
  AxisSet ReplicatedAxes(const Mesh& mesh) const;

  // Sets an axis, which if it splits a factor must be the innermost there. It becomes the
  // innermost of its new factor.
  [[nodiscard]] Layout With(int axis, int use) const;
  [[nodiscard]] Layout WithoutPartial() const;
  // Renames each factor f to `renamed[f]`. An axis on a factor that is renamed to a negative
  // number becomes `absent`, which is kReplicated or kPartial.
  [[nodiscard]] Layout Renamed(const std::vector<int>& renamed, int absent) const;

  uint64_t bits() const { return bits_; }
  auto operator<=>(const Layout&) const = default;

 private:
  int Depth(int axis) const;
  int CountOn(int factor) const;
  void Set(int axis, int use, int depth);

  uint64_t bits_ = 0;
};

// The place of a tensor's copy: one member of a mesh, in a micro-batch of `rows`.
struct Site {
  const Mesh& mesh;
  int member = 0;
  int64_t rows = 0;
};

// Pieces differ in size by at most one, and the larger come first, so member 0 holds the most.
Shard ShardOf(const FactoredType& type, Layout layout, const Site& site);
// These equal what the shard gives, at less cost.
TensorType LocalTypeOf(const FactoredType& type, Layout layout, const Site& site);
int64_t LocalBytes(const FactoredType& type, Layout layout, const Site& site);

// The pieces into which `factor` is cut.
int CutsOf(Layout layout, int factor, const Mesh& mesh);

// Such as "float32[8,4*12]".
std::string ToString(const FactoredType& type);
// One word for each axis, such as "(0 - +)": the factor split, replicated, or partial. A prime
// marks each step inwards where axes share a factor. `names` replace the factors' numbers.
std::string ToString(Layout layout, const Mesh& mesh, const std::vector<std::string>& names = {});
// Reads that text. Throws InputError, naming `subject`.
Layout ParseLayout(const std::string& text, const Mesh& mesh, const std::vector<std::string>& names,
                   const std::string& subject);

}  // namespace partita
