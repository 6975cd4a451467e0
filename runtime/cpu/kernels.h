#pragma once

#include <cstdint>
#include <memory>

#include "graph/strided_copy.h"
#include "ops_info/call.h"
#include "runtime/backend.h"
#include "runtime/cpu/make_kernel.h"

namespace partita::cpu {

class PrimitiveCache;
std::shared_ptr<PrimitiveCache> MakePrimitiveCache();

// What the kernels of one back end share.
struct Context {
  int threads = 1;
  std::shared_ptr<PrimitiveCache> primitives;
};

using PrepareFunction = std::unique_ptr<Kernel>(const Call& call, const Context& context);

// One line for each family, which has the file of that name. backend.cc has the table.
PrepareFunction PrepareAttention, PrepareAttentionGrad;
PrepareFunction PrepareBatchNorm, PrepareBatchNormGrad;
PrepareFunction PrepareConv, PrepareConvGradInput, PrepareConvGradWeight;
PrepareFunction PrepareCrossEntropySums, PrepareCrossEntropyGrad, PrepareFusedCrossEntropy;
PrepareFunction PrepareDropout;
PrepareFunction PrepareElementwise, PrepareAddInto, PrepareCast, PrepareWhere;
PrepareFunction PrepareExperts, PrepareExpertsWeightGrad;
PrepareFunction PrepareFused;
PrepareFunction PrepareBatchMoments;
PrepareFunction PrepareFusedSquares, PrepareFusedUpdate;
PrepareFunction PrepareGather, PrepareGatherGrad, PrepareGatherGradInto;
PrepareFunction PrepareGatherElements, PrepareScatterElements;
PrepareFunction PrepareLayerNorm, PrepareLayerNormGrad;
PrepareFunction PrepareMatMul, PrepareFusedMatMul;  // The second may return null.
PrepareFunction PrepareAddSquares, PrepareAdamWUpdate, PrepareSgdUpdate;
PrepareFunction PrepareMaxPool, PrepareMaxPoolGrad, PrepareSumPool, PrepareSumPoolGrad;
PrepareFunction PrepareReduceSum, PrepareReduceMax, PrepareReduceMin;
PrepareFunction PrepareSquaredDeviation, PrepareBatchNormSums;
PrepareFunction PrepareRotary, PrepareRotaryAt;
PrepareFunction PrepareCumSum, PrepareTopIndices;
PrepareFunction PrepareSoftmax, PrepareSoftmaxGrad;

std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype, const Context& context);
std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count,
                                    const Context& context);

// Serves a call on 16-bit floats with a kernel that knows only f32, by converting the operands
// through the workspace.
std::unique_ptr<Kernel> PrepareWidened(PrepareFunction* prepare, const Call& call,
                                       const Context& context);

// Throws the InputError for a call whose types no kernel serves.
[[noreturn]] void RefuseTypes(const Call& call);

constexpr bool ComputesInFloat32(DType dtype) { return AccumulatorOf(dtype) == DType::kFloat32; }

// A shape seen as [outer, extent, inner] around one axis.
struct AxisView {
  int64_t outer = 1;
  int64_t extent = 1;
  int64_t inner = 1;

  AxisView(const Shape& shape, int64_t axis)
      : outer(NumElements(std::span(shape).first(axis))),
        extent(shape[axis]),
        inner(NumElements(std::span(shape).subspan(axis + 1))) {}

  // Around the last axis.
  explicit AxisView(const Shape& shape) : AxisView(shape, std::ssize(shape) - 1) {}

  // Where one of the outer * inner lines along the axis starts.
  int64_t StartOf(int64_t line) const { return line / inner * extent * inner + line % inner; }
};

// Calls `visit` with a value of the unsigned type that is as wide as `dtype`.
template <typename Visitor>
auto VisitBits(DType dtype, const Visitor& visit) {
  switch (SizeOf(dtype)) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

}  // namespace partita::cpu
