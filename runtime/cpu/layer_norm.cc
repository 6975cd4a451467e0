#include <algorithm>

#include "graph/arithmetic.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/map.h"
#include "runtime/cpu/simd/rows.h"

namespace partita::cpu {
namespace {

// The parameters' gradients add up over bands of this many rows, and then over the bands, in an
// order that no thread count changes.
constexpr int64_t kBandRows = 32;

simd::Norm NormOf(const Call& call) {
  return {.epsilon = static_cast<float>(call.attributes.Float("epsilon")),
          .rms = call.attributes.Flag("rms"),
          .width = call.inputs[0].shape.back()};
}

}  // namespace

// Also serves AddLayerNorm.
std::unique_ptr<Kernel> PrepareLayerNorm(const Call& call, const Context& context) {
  const AxisView view(call.inputs[0].shape);
  const int64_t width = view.extent;
  const Parallel parallel(context.threads, view.outer, 3 * width);
  const DType dtype = call.inputs[0].dtype;
  const bool adds = call.outputs.size() == 2;
  const int64_t cached_rows = CeilDiv(4096, width);
  return MakeKernel([=, settings = NormOf(call)](Inputs inputs, Outputs outputs) {
    const Inputs vectors = inputs.subspan(adds ? 2 : 1);
    simd::Norm norm = settings;
    norm.scale = {vectors[0], dtype};
    if (vectors.size() > 1) norm.bias = {vectors[1], dtype};
    parallel.ForRanges([&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row += cached_rows) {
        const int64_t rows = std::min(cached_rows, end - row);
        const auto in = [&](const void* x) { return simd::ConstFloats{x, dtype} + row * width; };
        const auto out = [&](void* y) { return simd::Floats{y, dtype} + row * width; };
        if (adds) {
          const simd::Source terms[] = {{in(inputs[0])}, {in(inputs[1])}};
          simd::MapOf(ScalarOp::kAdd)(terms, out(outputs[0]), rows * width);
        }
        simd::LayerNorm(norm, in(adds ? outputs[0] : inputs[0]), out(outputs.back()), rows);
      }
    });
  });
}

// Also serves AddLayerNormGrad.
std::unique_ptr<Kernel> PrepareLayerNormGrad(const Call& call, const Context& context) {
  const AxisView view(call.inputs[0].shape);
  const int64_t width = view.extent;
  const int64_t bands = CeilDiv(view.outer, kBandRows);
  const Parallel parallel(context.threads, bands, 6 * view.outer * width / bands);
  const DType dtype = call.inputs[0].dtype;
  const bool adds = call.inputs.size() == 4;
  const std::shared_ptr<Kernel> add_bands = PrepareReduceSum(
      WholeCall("ReduceSum",
                {.inputs = {{DType::kFloat32, {bands, width}}}, .outputs = {{dtype, {1, width}}}}),
      context);
  WorkspaceLayout layout;
  const Slot<float> partial[] = {layout.Add<float>(bands * width),
                                 layout.Add<float>(bands * width)};
  const auto inner = layout.Add<std::byte>(add_bands->WorkspaceBytes());
  const auto run = [=, settings = NormOf(call)](Inputs inputs, Outputs outputs, void* workspace) {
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
      const int64_t at = band * kBandRows * width;
      const auto addend = adds ? simd::ConstFloats{inputs[3], dtype} + at : simd::ConstFloats();
      simd::LayerNormGrad(norm, dy + at, x + at, addend, dx + at, dscale, dbias,
                          std::min(kBandRows, view.outer - band * kBandRows));
    });
    for (size_t i = 0; i < std::size(partial); ++i) {
      const void* const sums[] = {partial[i].In(workspace)};
      add_bands->Run(sums, outputs.subspan(1 + i, 1), inner.In(workspace));
    }
  };
  return MakeKernel(layout.bytes(), run);
}

}  // namespace partita::cpu
