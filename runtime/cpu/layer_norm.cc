#include <algorithm>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/rows.h"

namespace partita::cpu {
namespace {

// The parameters' gradients add up over bands of this many rows, and then over the bands, in an
// order that no thread count changes.
constexpr int64_t kBandRows = 32;

simd::Norm NormOf(const Call& call) {
  return {.epsilon = static_cast<float>(call.attributes.Float("epsilon")),
          .rms = call.attributes.Flag("rms")};
}

}  // namespace

std::unique_ptr<Kernel> PrepareLayerNorm(const Call& call, const Context& context) {
  const AxisView view(call.inputs[0].shape);
  const Parallel parallel(context.threads, view.outer, 3 * view.extent);
  const DType dtype = call.inputs[0].dtype;
  return MakeKernel([=, settings = NormOf(call)](Inputs inputs, Outputs outputs) {
    simd::Norm norm = settings;
    norm.scale = {inputs[1], dtype};
    if (inputs.size() > 2) norm.bias = {inputs[2], dtype};
    const simd::ConstFloats x{inputs[0], dtype};
    const simd::Floats y{outputs[0], dtype};
    parallel.ForEach([&](int64_t row) {
      simd::LayerNorm(norm, x + row * view.extent, y + row * view.extent, view.extent);
    });
  });
}

std::unique_ptr<Kernel> PrepareLayerNormGrad(const Call& call, const Context& context) {
  const AxisView view(call.inputs[0].shape);
  const int64_t width = view.extent;
  const int64_t bands = CeilDiv(view.outer, kBandRows);
  const Parallel parallel(context.threads, bands, 6 * view.outer * width / bands);
  const DType dtype = call.inputs[0].dtype;
  const std::shared_ptr<Kernel> add_bands = PrepareReduceSum(
      WholeCall("ReduceSum",
                {.inputs = {{DType::kFloat32, {bands, width}}}, .outputs = {{dtype, {1, width}}}}),
      context);
  WorkspaceLayout layout;
  const Slot<float> partial[] = {layout.Add<float>(bands * width),
                                 layout.Add<float>(bands * width)};
  const auto inner = layout.Add<std::byte>(add_bands->WorkspaceBytes());
  return MakeKernel(layout.bytes(),
                    [=, settings = NormOf(call)](Inputs inputs, Outputs outputs, void* workspace) {
                      simd::Norm norm = settings;
                      norm.scale = {inputs[2], dtype};
                      const simd::ConstFloats dy{inputs[0], dtype};
                      const simd::ConstFloats x{inputs[1], dtype};
                      const simd::Floats dx{outputs[0], dtype};
                      parallel.ForEach([&](int64_t band) {
                        float* dscale = partial[0].In(workspace) + band * width;
                        float* dbias = partial[1].In(workspace) + band * width;
                        std::fill_n(dscale, width, 0.0F);
                        std::fill_n(dbias, width, 0.0F);
                        const int64_t end = std::min(view.outer, (band + 1) * kBandRows) * width;
                        for (int64_t at = band * kBandRows * width; at < end; at += width) {
                          simd::LayerNormGrad(norm, dy + at, x + at, dx + at, dscale, dbias, width);
                        }
                      });
                      for (size_t i = 0; i < std::size(partial); ++i) {
                        const void* const sums[] = {partial[i].In(workspace)};
                        add_bands->Run(sums, outputs.subspan(1 + i, 1), inner.In(workspace));
                      }
                    });
}

}  // namespace partita::cpu
