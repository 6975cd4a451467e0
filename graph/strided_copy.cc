#include "graph/strided_copy.h"

#include <cstddef>
#include <cstring>
#include <utility>

namespace partita {

StridedCopy Simplify(const StridedCopy& copy) {
  StridedCopy result{.source_offset = copy.source_offset, .target_offset = copy.target_offset};
  for (size_t d = 0; d < copy.extents.size(); ++d) {
    const int64_t extent = copy.extents[d];
    if (extent == 1) continue;
    const bool merges = !result.extents.empty() &&
                        result.source_strides.back() == extent * copy.source_strides[d] &&
                        result.target_strides.back() == extent * copy.target_strides[d];
    if (merges) {
      result.extents.back() *= extent;
      result.source_strides.back() = copy.source_strides[d];
      result.target_strides.back() = copy.target_strides[d];
    } else {
      result.extents.push_back(extent);
      result.source_strides.push_back(copy.source_strides[d]);
      result.target_strides.push_back(copy.target_strides[d]);
    }
  }
  if (result.extents.empty()) result.extents = result.source_strides = result.target_strides = {1};
  return result;
}

StridedCopy Reversed(StridedCopy copy) {
  std::swap(copy.source_offset, copy.target_offset);
  std::swap(copy.source_strides, copy.target_strides);
  return copy;
}

void CopyOnHost(const StridedCopy& copy, int64_t element_size, const void* source, void* target) {
  if (NumElements(copy.extents) == 0) return;
  StridedCopy runs = Simplify(copy);
  int64_t run_bytes = element_size;
  if (runs.source_strides.back() == 1 && runs.target_strides.back() == 1) {
    run_bytes *= runs.extents.back();
    runs.extents.pop_back();
  }
  Shape index(runs.extents.size(), 0);
  do {
    int64_t from = runs.source_offset;
    int64_t to = runs.target_offset;
    for (size_t d = 0; d < index.size(); ++d) {
      from += index[d] * runs.source_strides[d];
      to += index[d] * runs.target_strides[d];
    }
    std::memcpy(static_cast<std::byte*>(target) + to * element_size,
                static_cast<const std::byte*>(source) + from * element_size, run_bytes);
  } while (NextIndex(index, runs.extents));
}

}  // namespace partita
