#include <utility>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/indexing.h"
#include "runtime/cuda/kernels/sorted_positions.cuh"

namespace partita::cuda {
namespace {

// The local row that the index at `position` names.
__device__ int64_t RowOf(const GatherShape& shape, In indices, int64_t position) {
  int64_t index = Load<int64_t>(indices, position);
  if (index < 0) index += shape.global_extent;
  const bool held = index >= shape.begin && index < shape.begin + shape.data.extent;
  return held ? index - shape.begin : kNowhere;
}

// The offset in the data that the index at `position` names.
__device__ int64_t ElementOf(const ElementsShape& shape, In indices, int64_t position) {
  int64_t index = Load<int64_t>(indices, position);
  if (index < 0) index += shape.data.extent;
  if (index < 0 || index >= shape.data.extent) return kNowhere;
  return shape.base(position) + index * shape.data.inner;
}

// The workspace starts with each position's target. This is a merge sort in which every element
// finds its own place, by counting those of the neighbouring run that come before it.
SortedPositions SortByTarget(cudaStream_t stream, int64_t* workspace, int64_t count) {
  int64_t* from = workspace + count;
  int64_t* to = from + count;
  ThreadForEach(stream, count, [=] __device__(int64_t slot) { from[slot] = slot; });
  for (int64_t run = 1; run < count; run *= 2) {
    const SortedPositions runs = {workspace, from, count};
    ThreadForEach(stream, count, [=] __device__(int64_t slot) {
      const int64_t position = runs.positions[slot];
      const int64_t other = ((slot / run) ^ 1) * run;
      const int64_t other_end = scalar::Min(other + run, runs.count);
      const int64_t before = runs.Find(other, other_end, runs.targets[position], position) - other;
      to[slot - slot % (2 * run) + slot % run + before] = position;
    });
    std::swap(from, to);
  }
  return {workspace, from, count};
}

template <typename T>
void GatherAs(const Operands& operands, const GatherShape& shape) {
  const In data = operands.in[0];
  const In indices = operands.in[1];
  const Out y = operands.out[0];
  const AxisView gathered = {shape.data.outer, shape.indices, shape.data.inner};
  ThreadForEach(operands.stream, gathered.size(), [=] __device__(int64_t i) {
    const int64_t row = RowOf(shape, indices, gathered.AlongOf(i));
    Store(y, i, row == kNowhere ? T(0) : Load<T>(data, shape.data.Offset(gathered.LineOf(i), row)));
  });
}

void GatherWholeRows(const Operands& operands, const GatherShape& shape, int64_t packs) {
  const auto* data = static_cast<const uint4*>(operands.in[0].data);
  const In indices = operands.in[1];
  auto* y = static_cast<uint4*>(operands.out[0].data);
  ThreadForEach(operands.stream, shape.indices * packs, [=] __device__(int64_t i) {
    const int64_t row = RowOf(shape, indices, i / packs);
    y[i] = row == kNowhere ? uint4{} : data[row * packs + i % packs];
  });
}

template <typename T>
void SumRowsAs(const Operands& operands, const GatherShape& shape, const SortedPositions& sorted) {
  const In dy = operands.in[0];
  const Out d_data = operands.out[0];
  const AxisView gathered = {shape.data.outer, shape.indices, shape.data.inner};
  ThreadForEach(operands.stream, shape.data.size(), [=] __device__(int64_t i) {
    const int64_t line = shape.data.LineOf(i);
    T sum = 0;
    sorted.ForEachWith(shape.data.AlongOf(i), [&](int64_t position) {
      sum = scalar::Add(sum, Load<T>(dy, gathered.Offset(line, position)));
    });
    Store(d_data, i, sum);
  });
}

template <typename T>
void GatherElementsAs(const Operands& operands, const ElementsShape& shape) {
  const In data = operands.in[0];
  const In indices = operands.in[1];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, shape.indices, [=] __device__(int64_t position) {
    const int64_t element = ElementOf(shape, indices, position);
    Store(y, position, element == kNowhere ? T(0) : Load<T>(data, element));
  });
}

template <typename T>
__device__ T Scattered(ScatterMode mode, T old, T update) {
  switch (mode) {
    case ScatterMode::kAdd: return scalar::Add(old, update);
    case ScatterMode::kMul: return scalar::Mul(old, update);
    case ScatterMode::kMax: return scalar::Max(old, update);
    case ScatterMode::kMin: return scalar::Min(old, update);
    default: return update;
  }
}

template <typename T>
void ApplyUpdatesAs(const Operands& operands, int64_t count, ScatterMode mode,
                    const SortedPositions& sorted) {
  const In data = operands.in[0];
  const In updates = operands.in[2];
  const Out y = operands.out[0];
  ThreadForEach(operands.stream, count, [=] __device__(int64_t i) {
    T value = Load<T>(data, i);
    sorted.ForEachWith(
        i, [&](int64_t position) { value = Scattered(mode, value, Load<T>(updates, position)); });
    Store(y, i, value);
  });
}

}  // namespace

SortedPositions SortByRow(cudaStream_t stream, const GatherShape& shape, In indices,
                          void* workspace) {
  auto* targets = static_cast<int64_t*>(workspace);
  ThreadForEach(stream, shape.indices, [=] __device__(int64_t position) {
    targets[position] = RowOf(shape, indices, position);
  });
  return SortByTarget(stream, targets, shape.indices);
}

void LaunchGather(const Operands& operands, const GatherShape& shape) {
  const int64_t slice_bytes = shape.data.inner * SizeOf(operands.in[0].dtype);
  if (shape.data.outer == 1 && slice_bytes % sizeof(uint4) == 0) {
    return GatherWholeRows(operands, shape, slice_bytes / sizeof(uint4));
  }
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { GatherAs<decltype(zero)>(operands, shape); });
}

void LaunchGatherGrad(const Operands& operands, const GatherShape& shape) {
  const SortedPositions sorted =
      SortByRow(operands.stream, shape, operands.in[1], operands.workspace);
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { SumRowsAs<decltype(zero)>(operands, shape, sorted); });
}

void LaunchGatherElements(const Operands& operands, const ElementsShape& shape) {
  WithArithmeticOf(operands.in[0].dtype,
                   [&](auto zero) { GatherElementsAs<decltype(zero)>(operands, shape); });
}

void LaunchScatterElements(const Operands& operands, const ElementsShape& shape, ScatterMode mode) {
  const In indices = operands.in[1];
  auto* targets = static_cast<int64_t*>(operands.workspace);
  ThreadForEach(operands.stream, shape.indices, [=] __device__(int64_t position) {
    targets[position] = ElementOf(shape, indices, position);
  });
  const SortedPositions sorted = SortByTarget(operands.stream, targets, shape.indices);
  WithArithmeticOf(operands.in[0].dtype, [&](auto zero) {
    ApplyUpdatesAs<decltype(zero)>(operands, shape.data.size(), mode, sorted);
  });
}

}  // namespace partita::cuda
