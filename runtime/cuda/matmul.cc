#include "runtime/cuda/matmul.h"

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "graph/error.h"
#include "program/gpu/product_layout.h"
#include "program/gpu/workspace.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/product.h"

namespace partita::cuda {
namespace {

// An operand's way through the workspace, if it takes one.
class Detour {
 public:
  Detour(const std::optional<ProductLayout::Staged>& staged, DType dtype)
      : taken_(staged.has_value()), dtype_(dtype) {
    if (!staged) return;
    const StridedCopy& copy = staged->copy;
    offset_ = staged->offset;
    in_ = PlanCopy(copy, dtype);
    out_ = PlanCopy({copy.extents, 0, copy.target_strides, 0, copy.source_strides}, dtype);
    if (const auto& padding = staged->padding) {
      zeros_ = NumElements(padding->extents);
      padding_ = MakeIndexer(padding->extents, padding->target_strides, padding->target_offset);
    }
  }

  explicit operator bool() const { return taken_; }
  void* Place(const Operands& operands) const {
    return static_cast<std::byte*>(operands.workspace) + offset_;
  }

  // Where the product finds the operand, which may be absent.
  const void* Enter(const Operands& operands, const void* operand) const {
    if (!taken_ || operand == nullptr) return operand;
    if (zeros_ > 0) LaunchZeroBox(operands.stream, zeros_, padding_, {Place(operands), dtype_});
    LaunchCopy(operands.stream, in_, operand, Place(operands));
    return Place(operands);
  }

  void Leave(const Operands& operands, void* operand) const {
    LaunchCopy(operands.stream, out_, Place(operands), operand);
  }

 private:
  bool taken_;
  DType dtype_;
  int64_t offset_ = 0;
  UnitCopy in_, out_;
  int64_t zeros_ = 0;
  Indexer padding_;
};

GemmProblem ProblemOf(const Call& call, const ProductLayout& layout) {
  const Attributes& attributes = call.attributes;
  return {.shape = {layout.batch, layout.m, layout.n, layout.k, layout.a_transposed,
                    layout.b_transposed},
          .factors = call.inputs[0].dtype,
          .result = call.outputs[0].dtype,
          .has_bias = attributes.Flag("has_bias"),
          .has_addend = attributes.Flag("has_addend"),
          .activation = ActivationOf(attributes),
          .keeps_sum = attributes.Flag("keeps_sum"),
          .tf32 = attributes.Flag("tf32"),
          .timed = attributes.Flag("may_vary"),
          .workspace_budget = AlgorithmWorkspaceBytes(call)};
}

class MatMul {
 public:
  MatMul(Device& device, const Call& call, const ProductLayout& layout)
      : problem_(ProblemOf(call, layout)),
        swapped_(layout.swapped),
        last_input_(call.inputs.size() - 1),
        count_(NumElements(call.outputs[0].shape)),
        staged_bytes_(layout.staged_bytes),
        a_(layout.a, problem_.factors),
        b_(layout.b, problem_.factors),
        c_(layout.c, problem_.result),
        bias_(layout.bias, problem_.factors) {
    if (!IsFloat(problem_.factors)) return;
    PARTITA_CHECK(!problem_.has_bias || call.inputs[2].dtype == problem_.result);
    GemmProblem part = problem_;
    if (c_) {
      // The activation follows the copy, as `saved` and z do not lie as the product does.
      part.activation = Activation::kNone;
      part.keeps_sum = false;
    }
    gemm_ = SharedGemm(device, part);
  }

  int64_t WorkspaceBytes() const { return staged_bytes_ + (gemm_ ? gemm_->WorkspaceBytes() : 0); }

  void operator()(const Operands& operands) const {
    const void* last = operands.in[last_input_].data;
    const void* saved = problem_.activation == Activation::kGeluTanhGrad ? last : nullptr;
    void* y = operands.out[0].data;
    void* z = problem_.keeps_sum ? operands.out[1].data : y;
    const GemmOperands staged = {
        .a = a_.Enter(operands, operands.in[swapped_ ? 1 : 0].data),
        .b = b_.Enter(operands, operands.in[swapped_ ? 0 : 1].data),
        .bias = bias_.Enter(operands, problem_.has_bias ? operands.in[2].data : nullptr),
        .addend = c_.Enter(operands, problem_.has_addend ? last : nullptr),
        .saved = saved,
        .y = c_ ? c_.Place(operands) : y,
        .z = z,
        .workspace = static_cast<std::byte*>(operands.workspace) + staged_bytes_};
    if (gemm_) {
      gemm_->Run(operands.stream, staged);
    } else {
      LaunchIntegerProduct(operands.stream, problem_.shape, static_cast<const int64_t*>(staged.a),
                           static_cast<const int64_t*>(staged.b), static_cast<int64_t*>(staged.y));
    }
    if (!c_) return;
    c_.Leave(operands, z);
    LaunchFinishing(operands.stream, {problem_.result, count_, z, y, problem_.activation, saved});
  }

 private:
  GemmProblem problem_;
  bool swapped_;
  size_t last_input_;
  int64_t count_;
  int64_t staged_bytes_;
  Detour a_, b_, c_, bias_;
  std::shared_ptr<const Gemm> gemm_;
};

}  // namespace

Activation ActivationOf(const Attributes& attributes) {
  static const std::map<std::string_view, Activation> kByName = {
      {"", Activation::kNone},
      {"Relu", Activation::kRelu},
      {"Gelu", Activation::kGelu},
      {"GeluTanh", Activation::kGeluTanh},
      {"GeluTanhGrad", Activation::kGeluTanhGrad}};
  if (!attributes.Has("activation")) return Activation::kNone;
  return kByName.at(attributes.String("activation"));
}

Prepared PrepareMatMul(Device& device, const Call& call) {
  const MatMul matmul(device, call, ProductLayout(call));
  return {matmul, matmul.WorkspaceBytes()};
}

}  // namespace partita::cuda
