#pragma once

#include <cstdint>
#include <optional>

#include "graph/strided_copy.h"
#include "ops_info/call.h"

namespace partita {

// How a GPU takes a Conv, a ConvGradInput or a ConvGradWeight. Its library wants the channels last
// in the weight too, and padding that is alike at both ends and within the kernel's reach.
struct ConvolutionLayout {
  struct Staged {
    StridedCopy copy;    // From the operand to its place in the workspace.
    int64_t offset = 0;  // Of that place, in bytes.
    int64_t elements = 0;
  };

  explicit ConvolutionLayout(const Call& call);

  Shape x, w, y;  // As the operator has them, but x counts the padding that its copy adds.
  Shape pads;     // The rest of the padding.
  std::optional<Staged> staged_x, staged_w;
  int64_t staged_bytes = 0;
  int64_t library_bytes = 0;  // The most workspace that an engine may take.
};

}  // namespace partita
