#pragma once

#include <set>
#include <vector>

#include "program/program.h"

namespace partita {

struct OffloadRules {
  // For each operator.
  std::vector<int> blocks;
  std::vector<bool> offloads;
  // The chunks whose backward pass always follows their forward pass at once.
  std::set<int> unbroken_chunks;
  // Each micro-batch is done before the next begins, so the program's segments run in their order.
  bool is_sequential = false;
};

// Sends to the host what a forward pass makes and the later passes of such operators read, and
// fetches it for each of those passes. A copy runs beside the neighbouring block, or for longer
// where memory would be idle. The segments must not be cut into pieces yet.
void OffloadActivations(const OffloadRules& rules, Program& program);

}  // namespace partita
