#include "planner/pin_scope.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace partita {

PinScope::PinScope(GraphBuilder& builder, PinRules& pins, std::string_view name,
                   std::vector<int> ranks, std::string strategy)
    : builder_(builder),
      pins_(pins),
      scope_(builder, name),
      first_node_(builder.graph().nodes.size()),
      rule_{{}, std::move(ranks), std::move(strategy)} {
  if (name.empty()) throw InputError("a scope that pins operators needs a name");
}

PinScope::~PinScope() {
  const std::vector<Node>& nodes = builder_.graph().nodes;
  if (first_node_ == nodes.size()) return;
  // The nodes' names begin with this scope's, after those of any outer scopes.
  std::string common = nodes.back().name;
  for (const Node& node : nodes | std::views::drop(first_node_)) {
    common.erase(std::ranges::mismatch(common, node.name).in1, common.end());
  }
  rule_.patterns = {common.substr(0, common.rfind('/') + 1) + "*"};
  pins_.rules.push_back(std::move(rule_));
}

}  // namespace partita
