#pragma once

#include <cstdint>

#include "runtime/cuda/kernels/operands.h"

namespace partita::cuda {

// Gather and its gradient. The rank holds rows [begin, begin + data.extent) of `global_extent`.
struct GatherShape {
  AxisView data;
  int64_t begin = 0;
  int64_t global_extent = 0;
  int64_t indices = 0;
};

// GatherElements and ScatterElements. The index at position p, if its value is v, refers to the
// data's element at base(p) + v * data.inner.
struct ElementsShape {
  AxisView data;
  int64_t indices = 0;
  Indexer base;
};

enum class ScatterMode : uint8_t { kReplace, kAdd, kMul, kMax, kMin };

// The kernels that scatter first sort the indices, so that no two threads write one element.
constexpr int64_t ScatterWorkspaceBytes(int64_t indices) { return 3 * indices * sizeof(int64_t); }

void LaunchGather(const Operands& operands, const GatherShape& shape);
void LaunchGatherGrad(const Operands& operands, const GatherShape& shape);
void LaunchGatherElements(const Operands& operands, const ElementsShape& shape);
void LaunchScatterElements(const Operands& operands, const ElementsShape& shape, ScatterMode mode);

}  // namespace partita::cuda
