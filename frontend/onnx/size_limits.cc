#include "frontend/onnx/size_limits.h"

#include <algorithm>
#include <cmath>

#include "graph/error.h"

namespace partita::frontend {

void RequireSaneShape(const Shape& shape) {
  if (shape.size() > kMaxOnnxRank) {
    throw InputError("a tensor has {} dimensions, over the limit of {}", shape.size(),
                     kMaxOnnxRank);
  }
  double elements = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) throw InputError("shape {} has a negative extent", ToString(shape));
    elements *= std::max<int64_t>(extent, 1);
  }
  if (elements > std::ldexp(1, kMaxOnnxElementsLog2)) {
    throw InputError("shape {} is over the limit of 2^{} elements", ToString(shape),
                     kMaxOnnxElementsLog2);
  }
}

}  // namespace partita::frontend
