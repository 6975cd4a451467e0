#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/layout.h"
#include "ops_info/call.h"
#include "ops_info/step/optimizers/update_builder.h"

namespace partita {

// Where a node of an update runs, as its factors decide. The parts run in this order.
enum class UpdatePart : uint8_t {
  kCommon,  // On every rank, once for all parameters: it depends on none.
  kBefore,  // On every rank's shard, whatever the layout.
  kWhole,   // On one rank of the stage, which holds the operands whole, or its part of a stack.
  kAfter,   // On the shards again.
};

// The update of all parameters that are alike in their factors and their group. Tensors in the
// parts on shards have the weight's factors, unless they are common.
struct UpdateKind : UpdateGraph {
  ParameterGroup group;
  std::vector<TensorId> updated;  // The weight, and then its state.
  std::vector<UpdatePart> parts;  // For each node.
  // These three are indexed by tensor.
  std::vector<FactoredType> types;
  std::vector<TensorId> root;           // The tensor that it is a view of, or itself.
  std::vector<UpdatePart> last_reader;  // Of a root: the last part that reads it, or a view of it.
  // What travels to the rank of the whole part, and back.
  std::vector<TensorId> gathered;
  std::vector<TensorId> scattered;
  double whole_flops = 0;
  int stack_factors = 0;  // The weight's first factors, which make up its stack.

  int moments() const { return updated.size() - 1; }
  bool HasWholePart() const { return !gathered.empty(); }
  // All ranks of a stage then do the whole part, each for some of the stack.
  bool IsStack() const { return HasWholePart() && stack_factors > 0; }
  // The layout in which they do, where the state has the one given. It splits only the stack.
  Layout StackLayout(Layout state, const Mesh& mesh) const;
  UpdatePart PartOf(TensorId t) const;
  bool IsReadLater(TensorId t) const { return last_reader[root[t]] > PartOf(t); }
  // For a tensor that travels: the weight's factors, with its own type of element.
  FactoredType TypeLikeWeight(TensorId t) const { return types[updated[0]].As(types[t].dtype); }
  // A node's operands, where its part runs in this layout.
  OpTypes LocalTypes(NodeId n, Layout layout, const Site& site) const;
};

// `type` is the master weight's, and `precision` that of the run's products.
UpdateKind MakeUpdateKind(const FactoredType& type, DType precision, const ParameterGroup& group);

// The graph, and then what travels.
std::string ToString(const UpdateKind& kind);

}  // namespace partita
