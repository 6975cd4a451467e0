#pragma once

// From shapes and shards to the plain structures that kernels index with.

#include <cstdint>
#include <vector>

#include "graph/arithmetic.h"
#include "graph/shape.h"
#include "graph/shard.h"
#include "graph/strided_copy.h"
#include "ops_info/call.h"
#include "program/gpu/workspace.h"
#include "runtime/cuda/kernels/indexing.h"
#include "runtime/cuda/kernels/movement.h"
#include "runtime/cuda/kernels/operands.h"
#include "runtime/cuda/kernels/reduction.h"
#include "runtime/cuda/kernels/softmax.h"

namespace partita::cuda {

// Throws InputError if too many dimensions are left after neighbours merge.
Indexer MakeIndexer(const Shape& extents, const Shape& strides, int64_t offset = 0);

AxisView ViewAlong(const Shape& shape, int64_t axis);

AxesReduction ReductionOver(const Shape& shape, const std::vector<int64_t>& axes);

// For Gather or a gradient of it, where this rank holds `data` of the table.
GatherShape GatherShapeOf(const Call& call, const Shard& data);

// For CrossEntropySums or CrossEntropyGrad.
CrossEntropyShape CrossEntropyShapeOf(const Call& call);

// The mask for a tensor of which this rank holds `shard`.
DropoutMask MaskOf(const Shard& shard, double rate, int64_t stream);

// For buffers that are aligned to 16 bytes. Neighbouring threads write neighbouring units.
UnitCopy PlanCopy(const StridedCopy& copy, DType dtype);

// Rounds up to the alignment of operands, for dividing a workspace.
constexpr int64_t Aligned(int64_t bytes) { return RoundUp(bytes, kOperandAlignment); }

}  // namespace partita::cuda
