#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace partita::cpu::simd {

// The windows of a pooling along one spatial dimension, less their padding. Offsets count the
// input's elements.
struct WindowAxis {
  struct Taps {
    int64_t first = 0;
    int64_t count = 1;
  };

  std::vector<Taps> outputs = {Taps()};
  int64_t tap_stride = 0;
};

struct Windows {
  std::array<WindowAxis, 3> axes;
  int64_t channels = 1;  // At each position of an image.
};

// These pool `planes` neighbouring channels of one image. The gradients add to `dx`.
void MaxPool(const Windows& windows, int64_t planes, const float* x, float* y);
void SumPool(const Windows& windows, int64_t planes, const float* x, float* y);
void MaxPoolGrad(const Windows& windows, int64_t planes, const float* dy, const float* x,
                 float* dx);
void SumPoolGrad(const Windows& windows, int64_t planes, const float* dy, float* dx);

}  // namespace partita::cpu::simd
