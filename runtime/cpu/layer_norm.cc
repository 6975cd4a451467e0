#include <algorithm>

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
          .rms = call.attributes.Flag("rms")};
}

void AddRows(simd::ConstFloats a, simd::ConstFloats b, simd::Floats sum, int64_t width) {
  const simd::Source sources[] = {{a}, {b}};
  simd::MapOf(ScalarOp::kAdd)(sources, sum, width);
}

}  // namespace

// Also serves AddLayerNorm.
std::unique_ptr<Kernel> PrepareLayerNorm(const Call& call, const Context& context) {
  const AxisView view(call.inputs[0].shape);
  const int64_t width = view.extent;
  const Parallel parallel(context.threads, view.outer, 3 * width);
  const DType dtype = call.inputs[0].dtype;
  const bool adds = call.outputs.size() == 2;
  return MakeKernel([=, settings = NormOf(call)](Inputs inputs, Outputs outputs) {
    const Inputs vectors = inputs.subspan(adds ? 2 : 1);
    simd::Norm norm = settings;
    norm.scale = {vectors[0], dtype};
    if (vectors.size() > 1) norm.bias = {vectors[1], dtype};
    parallel.ForEach([&](int64_t row) {
      const auto in = [&](const void* x) { return simd::ConstFloats{x, dtype} + row * width; };
      const auto out = [&](void* y) { return simd::Floats{y, dtype} + row * width; };
      if (adds) AddRows(in(inputs[0]), in(inputs[1]), out(outputs[0]), width);
      simd::LayerNorm(norm, in(adds ? outputs[0] : inputs[0]), out(outputs.back()), width);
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
  const auto spare_rows = layout.Add<float>(adds ? parallel.workers() * width : 0);
  const auto inner = layout.Add<std::byte>(add_bands->WorkspaceBytes());
  const auto run = [=, settings = NormOf(call)](Inputs inputs, Outputs outputs, void* workspace) {
    simd::Norm norm = settings;
    norm.scale = {inputs[2], dtype};
    const simd::ConstFloats dy{inputs[0], dtype};
    const simd::ConstFloats x{inputs[1], dtype};
    const simd::Floats dx{outputs[0], dtype};
    parallel.ForTasks([&](int64_t band, int worker) {
      float* dscale = partial[0].In(workspace) + band * width;
      float* dbias = partial[1].In(workspace) + band * width;
      float* spare = adds ? spare_rows.In(workspace) + worker * width : nullptr;
      std::fill_n(dscale, width, 0.0F);
      std::fill_n(dbias, width, 0.0F);
      const int64_t end = std::min(view.outer, (band + 1) * kBandRows) * width;
      for (int64_t at = band * kBandRows * width; at < end; at += width) {
        simd::LayerNormGrad(norm, dy + at, x + at, adds ? simd::Floats{spare} : dx + at, dscale,
                            dbias, width);
        if (adds) AddRows({spare}, simd::ConstFloats{inputs[3], dtype} + at, dx + at, width);
      }
    });
    for (size_t i = 0; i < std::size(partial); ++i) {
      const void* const sums[] = {partial[i].In(workspace)};
      add_bands->Run(sums, outputs.subspan(1 + i, 1), inner.In(workspace));
    }
  };
  return MakeKernel(layout.bytes(), run);
}

}  // namespace partita::cpu
