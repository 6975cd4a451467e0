#include <algorithm>

#include "graph/arithmetic.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/window.h"

namespace partita::cpu {
namespace {

// A task pools this many channels of one image, each in a lane, so that windows of any shape need
// no shuffles.
constexpr int64_t kTaskChannels = 64;

simd::Windows WindowsOf(const Attributes& attributes, const Shape& x, const Shape& y) {
  simd::Windows windows{.channels = x.back()};
  const size_t rank = x.size() - 2;
  const Shape strides = RowMajorStrides(x);
  for (size_t d = 0; d < rank; ++d) {
    const int64_t kernel = attributes.Ints("kernel")[d];
    const int64_t dilation = attributes.Ints("dilations")[d];
    simd::WindowAxis& axis = windows.axes[windows.axes.size() - rank + d];
    axis.tap_stride = dilation * strides[1 + d];
    axis.outputs.resize(y[1 + d]);
    int64_t start = -attributes.Ints("pads_before")[d];
    for (simd::WindowAxis::Taps& taps : axis.outputs) {
      const int64_t first = CeilDiv(std::max<int64_t>(-start, 0), dilation);
      const int64_t end =
          std::min(kernel, CeilDiv(std::max<int64_t>(x[1 + d] - start, 0), dilation));
      taps = {(start + first * dilation) * strides[1 + d], std::max<int64_t>(end - first, 0)};
      start += attributes.Ints("strides")[d];
    }
  }
  return windows;
}

// The channels of one image that a task has, by their offsets in x and y.
struct Task {
  int64_t x = 0;
  int64_t y = 0;
  int64_t channels = 0;
};

const float* Floats(const void* operand) { return static_cast<const float*>(operand); }

// Calls `pool(windows, task, inputs, output)` for each task. A gradient's output starts as zeros.
template <typename Pool>
std::unique_ptr<Kernel> PreparePool(const Call& call, int threads, bool is_gradient, Pool pool) {
  const Shape& x = (is_gradient ? call.outputs : call.inputs)[0].shape;
  const Shape& y = (is_gradient ? call.inputs : call.outputs)[0].shape;
  const simd::Windows windows = WindowsOf(call.attributes, x, y);
  const int64_t channels = x.back();
  const int64_t x_size = NumElements(x) / x[0];
  const int64_t y_size = NumElements(y) / y[0];
  const int64_t groups = CeilDiv(channels, kTaskChannels);
  const Parallel parallel(threads, x[0] * groups, 4 * (x_size + y_size) / groups);
  return MakeKernel([=](Inputs inputs, Outputs outputs) {
    auto* const out = static_cast<float*>(outputs[0]);
    parallel.ForEach([&](int64_t item) {
      const int64_t first = item % groups * kTaskChannels;
      const Task task{item / groups * x_size + first, item / groups * y_size + first,
                      std::min(kTaskChannels, channels - first)};
      for (int64_t at = 0; is_gradient && at < x_size; at += channels) {
        std::fill_n(out + task.x + at, task.channels, 0.0F);
      }
      pool(windows, task, inputs, out);
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> PrepareMaxPool(const Call& call, const Context& context) {
  if (IsHalf(call.inputs[0].dtype)) return PrepareWidened(PrepareMaxPool, call, context);
  return PreparePool(call, context.threads, /*is_gradient=*/false,
                     [](const auto& windows, Task at, Inputs in, float* y) {
                       simd::MaxPool(windows, at.channels, Floats(in[0]) + at.x, y + at.y);
                     });
}

std::unique_ptr<Kernel> PrepareSumPool(const Call& call, const Context& context) {
  if (IsHalf(call.inputs[0].dtype)) return PrepareWidened(PrepareSumPool, call, context);
  return PreparePool(call, context.threads, /*is_gradient=*/false,
                     [](const auto& windows, Task at, Inputs in, float* y) {
                       simd::SumPool(windows, at.channels, Floats(in[0]) + at.x, y + at.y);
                     });
}

std::unique_ptr<Kernel> PrepareMaxPoolGrad(const Call& call, const Context& context) {
  if (IsHalf(call.inputs[0].dtype)) return PrepareWidened(PrepareMaxPoolGrad, call, context);
  return PreparePool(call, context.threads, /*is_gradient=*/true,
                     [](const auto& windows, Task at, Inputs in, float* dx) {
                       simd::MaxPoolGrad(windows, at.channels, Floats(in[0]) + at.y,
                                         Floats(in[1]) + at.x, dx + at.x);
                     });
}

std::unique_ptr<Kernel> PrepareSumPoolGrad(const Call& call, const Context& context) {
  if (IsHalf(call.inputs[0].dtype)) return PrepareWidened(PrepareSumPoolGrad, call, context);
  return PreparePool(call, context.threads, /*is_gradient=*/true,
                     [](const auto& windows, Task at, Inputs in, float* dx) {
                       simd::SumPoolGrad(windows, at.channels, Floats(in[0]) + at.y, dx + at.x);
                     });
}

}  // namespace partita::cpu
