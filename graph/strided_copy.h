#pragma once

#include <cstdint>

#include "graph/shape.h"

namespace partita {

// Copies a box of elements between two buffers. Offsets and strides count elements; source
// strides may be zero or negative.
struct StridedCopy {
  Shape extents;
  int64_t source_offset = 0;
  Shape source_strides;
  int64_t target_offset = 0;
  Shape target_strides;
};

// The same copy with as few dimensions as possible, but at least one.
StridedCopy Simplify(const StridedCopy& copy);

// The copy that takes each element back.
StridedCopy Reversed(StridedCopy copy);

// Runs `copy` on host memory, on the calling thread.
void CopyOnHost(const StridedCopy& copy, int64_t element_size, const void* source, void* target);

}  // namespace partita
