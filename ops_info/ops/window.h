#pragma once

// The geometry that convolution and pooling share. Tensors are [batch, channels, spatial...].

#include <cstdint>
#include <vector>

#include "graph/attributes.h"
#include "graph/shape.h"
#include "ops_info/ops/functions.h"

namespace partita {

Attributes ToAttributes(const Window& window);
Window WindowOf(const Attributes& attributes);

// The dimensions after the first two.
Shape SpatialOf(const Shape& shape);
Shape WithSpatial(int64_t first, int64_t second, const Shape& spatial);

// Throws InputError unless `type` is a float tensor with one to three spatial dimensions.
void ExpectImage(const TensorType& type, std::string_view role);

// The output's spatial shape. Throws InputError if the window does not suit `input` and `kernel`.
Shape WindowPositions(const Window& window, const Shape& input, const Shape& kernel);

// One kernel element, at one position of the window, that lies on the input and not on padding.
// Each member is a flat spatial offset.
struct Tap {
  int64_t output = 0;
  int64_t kernel = 0;
  int64_t input = 0;
};

// All taps, in order of output and then of kernel element.
std::vector<Tap> TapsOf(const Window& window, const Shape& input, const Shape& kernel);

}  // namespace partita
