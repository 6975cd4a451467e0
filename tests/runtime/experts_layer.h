#pragma once

#include <functional>
#include <vector>

#include "tests/runtime/kernel_harness.h"

namespace partita {

struct LayerResult {
  Call call;
  int output = 0;
  Array values;
};

// Takes a trial of Experts through all of its passes, each of which gets its private inputs from
// those before it. Gives all other results. The ids decide which forms of the calls are tried: on
// received tokens or not, and with which types and totals for the weights' gradients.
std::vector<LayerResult> RunExpertsLayer(
    const Trial& forward, const std::function<std::vector<Array>(const Trial&)>& run);

}  // namespace partita
