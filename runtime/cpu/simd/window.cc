#include "runtime/cpu/simd/window.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/window.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

// Calls `body(output, lane, for_taps)` for each window and each vector of planes, where
// `for_taps(visit)` calls `visit(input)` for the window's elements in row-major order.
template <typename Body>
HWY_INLINE void ForWindows(const Windows& windows, int64_t planes, const Body& body) {
  const int64_t z_stride = windows.axes[0].tap_stride;
  const int64_t y_stride = windows.axes[1].tap_stride;
  const int64_t x_stride = windows.axes[2].tap_stride;
  int64_t output = 0;
  for (const WindowAxis::Taps zs : windows.axes[0].outputs) {
    for (const WindowAxis::Taps ys : windows.axes[1].outputs) {
      for (const WindowAxis::Taps xs : windows.axes[2].outputs) {
        const int64_t first = zs.first + ys.first + xs.first;
        const auto for_taps = [&](const auto& visit) HWY_ATTR {
          for (int64_t z = 0; z < zs.count; ++z) {
            for (int64_t y = 0; y < ys.count; ++y) {
              const int64_t row = first + z * z_stride + y * y_stride;
              for (int64_t x = 0; x < xs.count; ++x) visit(row + x * x_stride);
            }
          }
        };
        for (int64_t lane = 0; lane < planes; lane += kLanes) body(output, lane, for_taps);
        output += windows.channels;
      }
    }
  }
}

HWY_INLINE void AddTo(float* total, Vec value, int64_t lane, int64_t planes) {
  Store(Load({total}, lane, planes) + value, {total}, lane, planes);
}

HWY_FLATTEN void MaxPool(const Windows& windows, int64_t planes, const float* x, float* y) {
  ForWindows(windows, planes, [&](int64_t output, int64_t lane, const auto& for_taps) HWY_ATTR {
    Vec largest = Splat(-kInfinity);
    for_taps([&](int64_t input)
                 HWY_ATTR { largest = MaxOrNaN(Load({x + input}, lane, planes), largest); });
    Store(largest, {y + output}, lane, planes);
  });
}

HWY_FLATTEN void SumPool(const Windows& windows, int64_t planes, const float* x, float* y) {
  ForWindows(windows, planes, [&](int64_t output, int64_t lane, const auto& for_taps) HWY_ATTR {
    Vec sum = Splat(0);
    for_taps([&](int64_t input) HWY_ATTR { sum += Load({x + input}, lane, planes); });
    Store(sum, {y + output}, lane, planes);
  });
}

HWY_FLATTEN void MaxPoolGrad(const Windows& windows, int64_t planes, const float* dy,
                             const float* x, float* dx) {
  ForWindows(windows, planes, [&](int64_t output, int64_t lane, const auto& for_taps) HWY_ATTR {
    // The winner is the first maximum, or the last NaN, by its number within the window.
    const hn::RebindToUnsigned<Tag> numbers;
    auto winner = hn::Zero(numbers);
    uint32_t tap = 0;
    Vec largest = Splat(-kInfinity);
    for_taps([&](int64_t input) HWY_ATTR {
      const Vec value = Load({x + input}, lane, planes);
      const auto wins = hn::Or(hn::Gt(value, largest), hn::IsNaN(value));
      largest = hn::IfThenElse(wins, value, largest);
      winner = hn::IfThenElse(hn::RebindMask(numbers, wins), hn::Set(numbers, tap++), winner);
    });
    const Vec gradient = Load({dy + output}, lane, planes);
    tap = 0;
    for_taps([&](int64_t input) HWY_ATTR {
      const auto won = hn::RebindMask(kTag, hn::Eq(winner, hn::Set(numbers, tap++)));
      AddTo(dx + input, hn::IfThenElseZero(won, gradient), lane, planes);
    });
  });
}

HWY_FLATTEN void SumPoolGrad(const Windows& windows, int64_t planes, const float* dy, float* dx) {
  ForWindows(windows, planes, [&](int64_t output, int64_t lane, const auto& for_taps) HWY_ATTR {
    const Vec gradient = Load({dy + output}, lane, planes);
    for_taps([&](int64_t input) HWY_ATTR { AddTo(dx + input, gradient, lane, planes); });
  });
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(MaxPool);
void MaxPool(const Windows& windows, int64_t planes, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(MaxPool)(windows, planes, x, y);
}

HWY_EXPORT(SumPool);
void SumPool(const Windows& windows, int64_t planes, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(SumPool)(windows, planes, x, y);
}

HWY_EXPORT(MaxPoolGrad);
void MaxPoolGrad(const Windows& windows, int64_t planes, const float* dy, const float* x,
                 float* dx) {
  HWY_DYNAMIC_DISPATCH(MaxPoolGrad)(windows, planes, dy, x, dx);
}

HWY_EXPORT(SumPoolGrad);
void SumPoolGrad(const Windows& windows, int64_t planes, const float* dy, float* dx) {
  HWY_DYNAMIC_DISPATCH(SumPoolGrad)(windows, planes, dy, dx);
}

}  // namespace partita::cpu::simd
#endif
