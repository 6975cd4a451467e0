#include "runtime/cuda/geometry.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "graph/error.h"

namespace partita::cuda {
namespace {

StridedCopy InTargetOrder(const StridedCopy& copy) {
  std::vector<size_t> order(copy.extents.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(),
                    [&](size_t d) { return std::abs(copy.target_strides[d]); });
  StridedCopy sorted = copy;
  for (size_t d = 0; d < order.size(); ++d) {
    sorted.extents[d] = copy.extents[order[d]];
    sorted.source_strides[d] = copy.source_strides[order[d]];
    sorted.target_strides[d] = copy.target_strides[order[d]];
  }
  return Simplify(sorted);
}

// Restates the copy in units of up to `most` adjacent elements, and returns how many.
int64_t Widen(StridedCopy& copy, int64_t most) {
  if (copy.source_strides.back() != 1 || copy.target_strides.back() != 1) return 1;
  std::vector<int64_t*> lengths = {&copy.extents.back(), &copy.source_offset, &copy.target_offset};
  for (size_t d = 0; d + 1 < copy.extents.size(); ++d) {
    lengths.insert(lengths.end(), {&copy.source_strides[d], &copy.target_strides[d]});
  }
  int64_t unit = most;
  for (const int64_t* length : lengths) unit = std::gcd(unit, *length);
  for (int64_t* length : lengths) *length /= unit;
  return unit;
}

// Takes the two dimensions of a transposition out of the copy, if it has two that are long enough.
TransposedPlane TakePlane(StridedCopy& copy) {
  constexpr int64_t kShortestSide = 16;
  if (copy.target_strides.back() != 1 || copy.extents.back() < kShortestSide) return {};
  if (std::abs(copy.source_strides.back()) <= 1) return {};
  for (size_t d = 0; d + 1 < copy.extents.size(); ++d) {
    if (copy.source_strides[d] != 1 || copy.extents[d] < kShortestSide) continue;
    return {std::exchange(copy.extents[d], 1), std::exchange(copy.extents.back(), 1),
            copy.source_strides.back(), copy.target_strides[d]};
  }
  return {};
}

}  // namespace

Indexer MakeIndexer(const Shape& extents, const Shape& strides, int64_t offset) {
  const StridedCopy merged =
      Simplify({.extents = extents, .source_strides = strides, .target_strides = strides});
  if (merged.extents.size() > Indexer::kMostDims) {
    throw InputError("CUDA kernels index at most {} dimensions, and {} has more; pass `device=cpu`",
                     Indexer::kMostDims, ToString(extents));
  }
  Indexer indexer = {.rank = static_cast<int>(merged.extents.size()), .offset = offset};
  std::ranges::copy(merged.extents, indexer.extents);
  std::ranges::copy(merged.source_strides, indexer.strides);
  return indexer;
}

AxisView ViewAlong(const Shape& shape, int64_t axis) {
  const std::span<const int64_t> extents = shape;
  return {NumElements(extents.first(axis)), shape[axis], NumElements(extents.subspan(axis + 1))};
}

AxesReduction ReductionOver(const Shape& shape, const std::vector<int64_t>& axes) {
  Shape kept = shape;
  Shape reduced(shape.size(), 1);
  for (const int64_t axis : axes) std::swap(kept[axis], reduced[axis]);
  const Shape strides = RowMajorStrides(shape);
  const Indexer terms = MakeIndexer(reduced, strides);
  const bool adjacent = terms.strides[terms.rank - 1] == 1;
  return {ReductionGrid::For(NumElements(kept), NumElements(reduced), adjacent),
          MakeIndexer(kept, strides), terms};
}

GatherShape GatherShapeOf(const Call& call, const Shard& data) {
  const int64_t axis = call.attributes.Int("axis");
  return {ViewAlong(data.LocalShape(), axis), data.Begin(axis), data.GlobalShape()[axis],
          NumElements(call.inputs.back().shape)};
}

CrossEntropyShape CrossEntropyShapeOf(const Call& call) {
  const Shape& logits = call.inputs[0].shape;
  const double smoothing = call.attributes.Float("smoothing");
  return {.rows = NumElements(logits) / logits.back(),
          .classes = logits.back(),
          .first_class = call.input_shards[0].Begin(logits.size() - 1),
          .label_weight = static_cast<float>(1 - smoothing),
          .base_weight = static_cast<float>(smoothing / call.attributes.Int("classes"))};
}

DropoutMask MaskOf(const Shard& shard, double rate, int64_t stream) {
  const StridedCopy first = CopyOut(shard.AtRow(0));
  return {.rate = rate,
          .stream = stream,
          .global = MakeIndexer(first.extents, first.source_strides, first.source_offset),
          .batch_stride = CopyOut(shard.AtRow(1)).source_offset - first.source_offset};
}

UnitCopy PlanCopy(const StridedCopy& copy, DType dtype) {
  constexpr int64_t kWidestUnitBytes = 16;
  StridedCopy plan = InTargetOrder(copy);
  const TransposedPlane plane = TakePlane(plan);
  const int64_t elements = Widen(plan, kWidestUnitBytes / SizeOf(dtype));
  return {.count = NumElements(plan.extents),
          .unit_bytes = elements * SizeOf(dtype),
          .source = MakeIndexer(plan.extents, plan.source_strides, plan.source_offset),
          .target = MakeIndexer(plan.extents, plan.target_strides, plan.target_offset),
          .plane = plane};
}

}  // namespace partita::cuda
