#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "frontend/passes/match.h"

namespace partita::frontend {

class Rewriter;

// What stands for a node's leading outputs from now on; nothing leaves the node as it is.
using Replacement = std::vector<Value>;

// Looks at one node, whose inputs are settled, and may build an equivalent. Each rewrite must make
// progress, as the rules see the new nodes in turn.
using Rule = Replacement (*)(Rewriter& rewriter, const Site& site);

// Applies rules to each node of a builder, in order, and merges equal nodes and constants. A
// constant that does not vary along a dimension becomes a smaller one and an Expand. Replaced
// nodes stay behind until the graph is pruned.
//
// Meanwhile a node's name only says where it came from, and need not be unique: new nodes take the
// name of the node that they replace. NameNodes makes proper names of these.
class Rewriter {
 public:
  Rewriter(GraphBuilder& builder, std::vector<Rule> rules);

  // Visits the nodes that were added since the last call, and gives what now stands for `value`.
  // Rules may call it too.
  Value Settled(Value value);

  // Settles the graph's outputs and updates, and prunes it.
  Graph Finish();

  // The name for nodes that are added from outside a rule. If empty, they keep their own.
  void set_origin(std::string origin) { origin_ = std::move(origin); }

  // The node of `site` again, with its name, on other inputs.
  std::vector<Value> Reapply(const Site& site, const std::vector<Value>& inputs);
  std::vector<Value> Reapply(const Site& site, const std::vector<Value>& inputs,
                             Attributes attributes);

  // Whether several nodes read `value` when this rewriter was made.
  bool IsShared(Value value) const;

  // Takes `elements` from the allowance for folded constants; false if too little is left.
  bool SpendOnFolding(int64_t elements);

 private:
  void CatchUp();
  void Visit(NodeId id);
  TensorId Resolve(TensorId id);
  TensorId Intern(TensorId constant);
  void Replace(TensorId from, TensorId to);

  GraphBuilder& builder_;
  std::vector<Rule> rules_;
  NodeId next_ = 0;  // The first node that this level of the recursion has yet to visit.
  int depth_ = 0;
  std::string origin_;
  std::unordered_set<NodeId> named_;
  std::unordered_map<TensorId, TensorId> replacements_;
  std::unordered_map<TensorId, int> uses_;
  std::unordered_map<std::string, NodeId> nodes_by_key_;
  std::unordered_multimap<size_t, TensorId> constants_by_hash_;
  int64_t folding_allowance_ = int64_t{1} << 27;
};

}  // namespace partita::frontend
