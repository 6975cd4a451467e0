#include "runtime/cpu/kernels.h"
#include "runtime/cpu/onednn.h"
#include "runtime/cpu/winograd.h"

namespace partita::cpu {
namespace {

std::unique_ptr<Kernel> Prepare(const Convolution& convolution, const Context& context) {
  return SuitsWinograd(convolution) ? PrepareWinograd(convolution, context.threads)
                                    : PrepareConvolution(convolution, context);
}

}  // namespace

std::unique_ptr<Kernel> PrepareConv(const Call& call, const Context& context) {
  const auto& [dtype, x] = call.inputs[0];
  if (!OneDnnServes(dtype)) return PrepareWidened(PrepareConv, call, context);
  return Prepare({Convolution::kForward, dtype, x, call.inputs[1].shape, call.outputs[0].shape,
                  call.attributes},
                 context);
}

std::unique_ptr<Kernel> PrepareConvGradInput(const Call& call, const Context& context) {
  const auto& [dtype, x] = call.outputs[0];
  const Shape& w = call.inputs[1].shape;
  // For strided depthwise convolutions, oneDNN's bf16 kernel is some 30 times slower than its f32.
  const bool strided_depthwise = w[1] == 1 && NumElements(call.attributes.Ints("strides")) > 1;
  if (!OneDnnServes(dtype) || (IsHalf(dtype) && strided_depthwise)) {
    return PrepareWidened(PrepareConvGradInput, call, context);
  }
  return Prepare({Convolution::kInputGradient, dtype, x, w, call.inputs[0].shape, call.attributes},
                 context);
}

std::unique_ptr<Kernel> PrepareConvGradWeight(const Call& call, const Context& context) {
  const auto& [dtype, x] = call.inputs[1];
  if (!OneDnnServes(dtype)) return PrepareWidened(PrepareConvGradWeight, call, context);
  return Prepare({Convolution::kWeightGradient, dtype, x, call.outputs[0].shape,
                  call.inputs[0].shape, call.attributes},
                 context);
}

}  // namespace partita::cpu
