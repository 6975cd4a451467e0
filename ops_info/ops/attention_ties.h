#pragma once

#include <cmath>

#include "ops_info/ops/host_device.h"

namespace partita {

// Where a finite mask such as -1e9 hides every key of a query, it swallows the scores, so the keys
// tie. It also swallows the logarithm of their count, which the gradient must then find again.
PARTITA_HOST_DEVICE bool LacksCountOfTies(float log_sum_exp) {
  return log_sum_exp <= -0x1p24F && log_sum_exp != -INFINITY;
}

// Whether the key with this bias is one of those that tie.
PARTITA_HOST_DEVICE bool Ties(float bias, float log_sum_exp) {
  return bias - log_sum_exp >= log_sum_exp * 0x1p-20F;
}

}  // namespace partita
