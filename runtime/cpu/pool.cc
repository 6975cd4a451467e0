#include <algorithm>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/window.h"

namespace partita::cpu {
namespace {

// Planes are transposed in groups, so that each lane of a vector follows one plane and windows of
// any shape need no shuffles.
constexpr int64_t kGroupPlanes = simd::kMaxLanes;

simd::Windows WindowsOf(const Attributes& attributes, const Shape& x, const Shape& y) {
  simd::Windows windows;
  const size_t rank = x.size() - 2;
  const Shape strides = RowMajorStrides(x);
  for (size_t d = 0; d < rank; ++d) {
    const int64_t kernel = attributes.Ints("kernel")[d];
    const int64_t dilation = attributes.Ints("dilations")[d];
    simd::WindowAxis& axis = windows[windows.size() - rank + d];
    axis.tap_stride = dilation * strides[2 + d];
    axis.outputs.resize(y[2 + d]);
    int64_t start = -attributes.Ints("pads_before")[d];
    for (simd::WindowAxis::Taps& taps : axis.outputs) {
      const int64_t first = CeilDiv(std::max<int64_t>(-start, 0), dilation);
      const int64_t end =
          std::min(kernel, CeilDiv(std::max<int64_t>(x[2 + d] - start, 0), dilation));
      taps = {(start + first * dilation) * strides[2 + d], std::max<int64_t>(end - first, 0)};
      start += attributes.Ints("strides")[d];
    }
  }
  return windows;
}

// `pool(windows, planes, inputs, output)` works on a group's interleaved planes. A gradient's
// output starts as zeros.
template <typename Pool>
std::unique_ptr<Kernel> PreparePool(const Call& call, int threads, bool is_gradient, Pool pool) {
  const Shape& x = (is_gradient ? call.outputs : call.inputs)[0].shape;
  const Shape& y = (is_gradient ? call.inputs : call.outputs)[0].shape;
  const simd::Windows windows = WindowsOf(call.attributes, x, y);
  const int64_t planes = x[0] * x[1];
  const int64_t groups = CeilDiv(planes, kGroupPlanes);
  const Parallel parallel(threads, groups, 4 * (NumElements(x) + NumElements(y)) / groups);

  struct Operand {
    int64_t plane_size;
    Slot<float> slot;
  };
  WorkspaceLayout layout;
  const auto place = [&](const TensorType& type) {
    const int64_t size = NumElements(type.shape) / planes;
    return Operand{size, layout.Add<float>(size * std::min(planes, kGroupPlanes))};
  };
  std::vector<Operand> sources(call.inputs.size());
  std::ranges::transform(call.inputs, sources.begin(), place);
  const Operand result = place(call.outputs[0]);
  const DType dtype = call.inputs[0].dtype;

  return MakeKernel(
      parallel.workers() * layout.bytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
        parallel.ForTasks([&](int64_t group, int worker) {
          void* const mine = layout.OfWorker(workspace, worker);
          const int64_t first = group * kGroupPlanes;
          const int64_t count = std::min(kGroupPlanes, planes - first);
          const float* interleaved[2] = {};
          for (size_t i = 0; i < sources.size(); ++i) {
            const auto [size, slot] = sources[i];
            simd::TransposeFloats(
                simd::ConstFloats{inputs[i], dtype} + first * size, {slot.In(mine)},
                {.rows = count, .columns = size, .from_stride = size, .to_stride = count});
            interleaved[i] = slot.In(mine);
          }
          const auto [size, slot] = result;
          if (is_gradient) std::fill_n(slot.In(mine), size * count, 0.0F);
          pool(windows, count, interleaved, slot.In(mine));
          simd::TransposeFloats(
              {slot.In(mine)}, simd::Floats{outputs[0], dtype} + first * size,
              {.rows = size, .columns = count, .from_stride = count, .to_stride = size});
        });
      });
}

}  // namespace

std::unique_ptr<Kernel> PrepareMaxPool(const Call& call, const Context& context) {
  return PreparePool(call, context.threads, /*is_gradient=*/false,
                     [](const auto& windows, int64_t planes, const float** in, float* y) {
                       simd::MaxPool(windows, planes, in[0], y);
                     });
}

std::unique_ptr<Kernel> PrepareSumPool(const Call& call, const Context& context) {
  return PreparePool(call, context.threads, /*is_gradient=*/false,
                     [](const auto& windows, int64_t planes, const float** in, float* y) {
                       simd::SumPool(windows, planes, in[0], y);
                     });
}

std::unique_ptr<Kernel> PrepareMaxPoolGrad(const Call& call, const Context& context) {
  return PreparePool(call, context.threads, /*is_gradient=*/true,
                     [](const auto& windows, int64_t planes, const float** in, float* dx) {
                       simd::MaxPoolGrad(windows, planes, in[0], in[1], dx);
                     });
}

std::unique_ptr<Kernel> PrepareSumPoolGrad(const Call& call, const Context& context) {
  return PreparePool(call, context.threads, /*is_gradient=*/true,
                     [](const auto& windows, int64_t planes, const float** in, float* dx) {
                       simd::SumPoolGrad(windows, planes, in[0], dx);
                     });
}

}  // namespace partita::cpu
