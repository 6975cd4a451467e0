#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops_info/builder.h"
#include "planner/pins/pins.h"

namespace partita {

// A scope of the graph builder that pins the operators made in it, as a rule of a pins file does:
// to ranks, to a strategy such as "(4,1),(1,2)", or to both. It adds that rule as it ends.
class PinScope {
 public:
  PinScope(GraphBuilder& builder, PinRules& pins, std::string_view name, std::vector<int> ranks,
           std::string strategy = "");
  ~PinScope();

 private:
  GraphBuilder& builder_;
  PinRules& pins_;
  const GraphBuilder::Scope scope_;
  const size_t first_node_;
  PinRule rule_;
};

}  // namespace partita
