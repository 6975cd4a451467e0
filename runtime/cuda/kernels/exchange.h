#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

struct RouteShape {
  int64_t tokens = 0;
  int64_t choices = 0;
  int64_t experts = 0;
  int64_t members = 0;
  int64_t rows = 0;  // Of the list of copies.
};

void LaunchRouteTokens(const Operands& operands, const RouteShape& shape);

struct GatherSumShape {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t tokens = 0;
  int64_t choices = 0;
};

void LaunchGatherSum(const Operands& operands, const GatherSumShape& shape);

}  // namespace partita::cuda
