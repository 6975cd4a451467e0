// cuBLASLt takes scales for blocks of 128 on Hopper, exponents for blocks of 32 from Blackwell on,
// and on Ada only one scale for a whole matrix. All three take the codes as they lie, which is the
// form that its manual calls TN.
#include "runtime/cuda/fp8_product.h"

#include <array>
#include <cstddef>
#include <memory>

#include "ops_info/fp8/description.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/generated/fp8_source.h"
#include "runtime/cuda/matmul.h"

namespace partita::cuda {
namespace {

constexpr int kAda = 89;
constexpr int kBlackwell = 100;

class Fp8Product {
 public:
  Fp8Product(Device& device, Generator& generator, const Call& call, int capability)
      : by_rows_(Fp8PathOf(capability) == Fp8Path::kByRows),
        layout_(call, Fp8PathOf(capability)),
        last_input_(call.inputs.size() - 1),
        count_(NumElements(call.outputs[0].shape)) {
    const auto [a, b] = fp8::Product(call.attributes);
    const Attributes& attributes = call.attributes;
    const auto scaling = [&](const fp8::Matrix& factor) {
      if (by_rows_) return Scaling::kNone;
      if (capability >= kBlackwell) return Scaling::kExponents;
      return factor.square ? Scaling::kSquares : Scaling::kRuns;
    };
    problem_ = {.shape = {1, a.padded_rows(), b.padded_rows(), a.padded_terms(), false, true},
                .factors = DType::kUInt8,
                .result = call.outputs[0].dtype,
                .has_bias = attributes.Flag("has_bias"),
                .has_addend = attributes.Flag("has_addend"),
                .activation = ActivationOf(attributes),
                .keeps_sum = attributes.Flag("keeps_sum"),
                .timed = attributes.Flag("may_vary"),
                .workspace_budget = layout_.algorithm_bytes,
                .a_scaling = scaling(a),
                .b_scaling = scaling(b)};
    if (by_rows_ || capability >= kBlackwell) {
      const auto generate = by_rows_ ? GenerateScaleRows : GenerateTileExponents;
      converters_ = {generator.Prepare(generate(a)), generator.Prepare(generate(b))};
    }
    GemmProblem part = problem_;
    if (layout_.stages_result) {
      unpad_ = generator.Prepare(GenerateUnpad(call.outputs[0]));
      part.has_bias = part.has_addend = part.keeps_sum = false;
      part.activation = Activation::kNone;
    }
    gemm_ = SharedGemm(device, part);
  }

  int64_t WorkspaceBytes() const { return layout_.staged_bytes + gemm_->WorkspaceBytes(); }

  void operator()(const Operands& operands) const {
    const Factor a = Converted(operands, 0), b = Converted(operands, 1);
    const void* last = operands.in[last_input_].data;
    void* y = operands.out[0].data;
    const GemmOperands all = {
        .a = a.codes,
        .b = b.codes,
        .bias = problem_.has_bias ? operands.in[fp8::Product::kFactorInputs].data : nullptr,
        .addend = problem_.has_addend ? last : nullptr,
        .saved = problem_.activation == Activation::kGeluTanhGrad ? last : nullptr,
        .y = y,
        .z = problem_.keeps_sum ? operands.out[1].data : y,
        .workspace = Place(operands, layout_.staged_bytes),
        .a_scales = a.scales,
        .b_scales = b.scales};
    if (!unpad_) return gemm_->Run(operands.stream, all);

    GemmOperands staged = all;
    staged.bias = staged.addend = staged.saved = nullptr;
    staged.y = staged.z = Place(operands, layout_.result);
    gemm_->Run(operands.stream, staged);
    const std::array<const void*, 5> inputs = {staged.y, by_rows_ ? a.scales : nullptr, b.scales,
                                               all.bias, all.addend};
    unpad_->Run(inputs, {&all.z, 1}, nullptr);
    LaunchFinishing(operands.stream,
                    {problem_.result, count_, all.z, y, problem_.activation, all.saved});
  }

 private:
  struct Factor {
    const void* codes;
    const void* scales;
  };

  static void* Place(const Operands& operands, int64_t offset) {
    return static_cast<std::byte*>(operands.workspace) + offset;
  }

  // As this GPU takes it.
  Factor Converted(const Operands& operands, size_t i) const {
    const std::array given = {operands.in[2 * i].data, operands.in[2 * i + 1].data};
    if (!converters_[i]) return {given[0], given[1]};
    const std::array made = {Place(operands, layout_.codes[i]), Place(operands, layout_.scales[i])};
    if (by_rows_) {
      converters_[i]->Run(given, made, nullptr);
      return {made[0], made[1]};
    }
    converters_[i]->Run({&given[1], 1}, {&made[1], 1}, nullptr);
    return {given[0], made[1]};
  }

  bool by_rows_;
  Fp8Layout layout_;
  size_t last_input_;
  int64_t count_;
  GemmProblem problem_;
  std::array<std::shared_ptr<Kernel>, 2> converters_;
  std::shared_ptr<Kernel> unpad_;
  std::shared_ptr<const Gemm> gemm_;
};

}  // namespace

Fp8Path Fp8PathOf(int capability) {
  if (capability < kAda) return Fp8Path::kEmulated;
  return capability == kAda ? Fp8Path::kByRows : Fp8Path::kByBlocks;
}

Prepared PrepareFp8Product(Device& device, Generator& generator, const Call& call) {
  const Fp8Product product(device, generator, call, generator.Capability());
  return {product, product.WorkspaceBytes()};
}

}  // namespace partita::cuda
