#include "runtime/cpu/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "graph/error.h"
#include "ops_info/fused/parts.h"
#include "runtime/cpu/exchange.h"
#include "runtime/cpu/expert_load.h"
#include "runtime/cpu/host_backend.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/labelled_rows.h"
#include "runtime/cpu/outside_kernels.h"
#include "runtime/cpu/quantize.h"
#include "runtime/cpu/recurrent.h"
#include "runtime/from_parts.h"

namespace partita {
namespace cpu {
namespace {

constexpr int kMaxThreads = 4096;

// The first input's types that a kernel serves.
enum class Serves : uint8_t {
  kFloats,   // f16, bf16 and f32.
  kNumbers,  // Those and int64.
  kAll,
};

struct Entry {
  std::string_view op;
  PrepareFunction* prepare;
  Serves serves = Serves::kFloats;
};

// Besides these, each scalar function has a kernel, from PrepareElementwise.
constexpr Entry kKernels[] = {
    {"AdamWUpdate", PrepareAdamWUpdate},
    {"AddInto", PrepareAddInto, Serves::kAll},
    {"AddLayerNorm", PrepareLayerNorm},
    {"AddLayerNormGrad", PrepareLayerNormGrad},
    {"AddSquares", PrepareAddSquares, Serves::kAll},
    {"Attention", PrepareAttention},
    {"AttentionGrad", PrepareAttentionGrad},
    {"AttentionPacked", PrepareAttention},
    {"AttentionPackedGrad", PrepareAttentionGrad},
    {"BatchMoments", PrepareBatchMoments},
    {"BatchNorm", PrepareBatchNorm},
    {"BatchNormGrad", PrepareBatchNormGrad},
    {"BatchNormSums", PrepareBatchNormSums},
    {"Cast", PrepareCast, Serves::kAll},
    {"CausalConv", PrepareCausalConv},
    {"CausalConvGrad", PrepareCausalConvGrad},
    {"Conv", PrepareConv},
    {"ConvGradInput", PrepareConvGradInput},
    {"ConvGradWeight", PrepareConvGradWeight},
    {"CrossEntropyGrad", PrepareCrossEntropyGrad},
    {"CrossEntropySums", PrepareCrossEntropySums},
    {"CumSum", PrepareCumSum, Serves::kNumbers},
    {"Dequantize", PrepareDequantize, Serves::kAll},
    {"Dropout", PrepareDropout},
    {"ExpertLoad", PrepareExpertLoad, Serves::kNumbers},
    {"Experts", PrepareExperts},
    {"ExpertsGrad", PrepareExperts},
    {"ExpertsWeightGrad", PrepareExpertsWeightGrad},
    {"Fused", PrepareFused, Serves::kAll},
    {"FusedCrossEntropy", PrepareFusedCrossEntropy},
    {"FusedMatMul", PrepareFusedMatMul},
    {"FusedSquares", PrepareFusedSquares, Serves::kAll},
    {"FusedUpdate", PrepareFusedUpdate, Serves::kAll},
    {"Gather", PrepareGather, Serves::kAll},
    {"GatherElements", PrepareGatherElements, Serves::kAll},
    {"GatherGrad", PrepareGatherGrad},
    {"GatherGradInto", PrepareGatherGradInto},
    {"GatherSum", PrepareGatherSum},
    {"LabelledRows", PrepareLabelledRows, Serves::kNumbers},
    {"LayerNorm", PrepareLayerNorm},
    {"LayerNormGrad", PrepareLayerNormGrad},
    {"LinearAttention", PrepareLinearAttention},
    {"LinearAttentionGrad", PrepareLinearAttentionGrad},
    {"MatMul", PrepareMatMul, Serves::kNumbers},
    {"MaxPool", PrepareMaxPool},
    {"MaxPoolGrad", PrepareMaxPoolGrad},
    {"Quantize", PrepareQuantize},
    {"ReduceMax", PrepareReduceMax, Serves::kNumbers},
    {"ReduceMin", PrepareReduceMin, Serves::kNumbers},
    {"ReduceSum", PrepareReduceSum, Serves::kNumbers},
    {"Rotary", PrepareRotary},
    {"RotaryAt", PrepareRotaryAt},
    {"RouteTokens", PrepareRouteTokens, Serves::kAll},
    {"ScatterElements", PrepareScatterElements, Serves::kAll},
    {"SelectiveScan", PrepareSelectiveScan},
    {"SelectiveScanGrad", PrepareSelectiveScanGrad},
    {"SgdUpdate", PrepareSgdUpdate},
    {"Softmax", PrepareSoftmax},
    {"SoftmaxGrad", PrepareSoftmaxGrad},
    {"SquaredDeviation", PrepareSquaredDeviation},
    {"SumPool", PrepareSumPool},
    {"SumPoolGrad", PrepareSumPoolGrad},
    {"TopIndices", PrepareTopIndices, Serves::kNumbers},
    {"Where", PrepareWhere, Serves::kAll},
};

bool IsServed(DType dtype, Serves serves) {
  return serves == Serves::kAll || ComputesInFloat32(dtype) ||
         (serves == Serves::kNumbers && dtype == DType::kInt64);
}

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(int threads) : context_{threads, MakePrimitiveCache()} {}

  std::string Description() const override {
    return fmt::format("CPU, {} thread{}", context_.threads, context_.threads == 1 ? "" : "s");
  }

  std::unique_ptr<Kernel> Prepare(const Call& call) override {
    const Entry* entry = std::ranges::find(kKernels, call.op, &Entry::op);
    if (entry == std::end(kKernels)) {
      if (HasOutsideKernel(call.op)) return PrepareOutside(call, context_);
      return HasParts(call.op) ? PrepareFromParts(*this, call) : PrepareElementwise(call, context_);
    }
    if (!IsServed(call.inputs[0].dtype, entry->serves)) RefuseTypes(call);
    std::unique_ptr<Kernel> kernel = entry->prepare(call, context_);
    return kernel != nullptr ? std::move(kernel) : PrepareFromParts(*this, call);
  }

  std::unique_ptr<Kernel> PrepareCopy(const StridedCopy& copy, DType dtype) override {
    return cpu::PrepareCopy(copy, dtype, context_);
  }

  std::unique_ptr<Kernel> PrepareFill(double value, DType dtype, int64_t count) override {
    return cpu::PrepareFill(value, dtype, count, context_);
  }

 private:
  Context context_;
};

}  // namespace

void RefuseTypes(const Call& call) {
  throw InputError("the CPU has no fast kernel for {} on {}; `precision=fp64` runs it slowly",
                   call.op, ToString(call.inputs[0]));
}

}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(int threads) {
  if (threads < 1 || threads > cpu::kMaxThreads) {
    throw InputError("cannot run on {} threads; give `threads` a count from 1 to {}", threads,
                     cpu::kMaxThreads);
  }
  return std::make_unique<cpu::CpuBackend>(threads);
}

}  // namespace partita
