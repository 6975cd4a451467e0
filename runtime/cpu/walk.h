#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "graph/shape.h"

namespace partita::cpu {

// Walks a box in row-major order, following it in N strided operands at once.
template <size_t N>
class Walk {
 public:
  using Offsets = std::array<int64_t, N>;

  // Merges neighbouring dimensions wherever all operands allow, to make runs long.
  Walk(const Shape& extents, const std::array<Shape, N>& strides) : size_(NumElements(extents)) {
    for (size_t d = extents.size(); d-- > 0;) {
      if (extents[d] == 1) continue;
      Dim dim{extents[d]};
      bool merges = !dims_.empty();
      for (size_t k = 0; k < N; ++k) {
        dim.strides[k] = strides[k][d];
        merges = merges && dim.strides[k] == dims_.back().extent * dims_.back().strides[k];
      }
      if (merges) {
        dims_.back().extent *= dim.extent;
      } else {
        dims_.push_back(dim);
      }
    }
    if (dims_.empty()) dims_.emplace_back();
  }

  int64_t size() const { return size_; }
  // The length of a whole run, and each operand's stride within one.
  int64_t run() const { return dims_[0].extent; }
  const Offsets& steps() const { return dims_[0].strides; }

  Offsets OffsetsAt(int64_t position) const {
    Index index;
    return Seek(position, index);
  }

  // Calls `body(position, offsets, count)` for each run, or part of one, in [begin, end).
  template <typename Body>
  void ForRuns(int64_t begin, int64_t end, const Body& body) const {
    Index index;
    Offsets offsets = Seek(begin, index);
    while (begin < end) {
      const int64_t count = std::min(run() - index[0], end - begin);
      body(begin, offsets, count);
      begin += count;
      for (size_t d = 0; d + 1 < dims_.size(); ++d) {
        for (size_t k = 0; k < N; ++k) {
          offsets[k] += dims_[d + 1].strides[k] - index[d] * dims_[d].strides[k];
        }
        index[d] = 0;
        if (++index[d + 1] < dims_[d + 1].extent) break;
      }
    }
  }

 private:
  struct Dim {
    int64_t extent = 1;
    Offsets strides = {};
  };
  // Every extent is at least 2, so there are fewer dimensions than a size has bits.
  using Index = std::array<int64_t, 64>;

  Offsets Seek(int64_t position, Index& index) const {
    Offsets offsets = {};
    for (size_t d = 0; d < dims_.size(); ++d) {
      index[d] = d + 1 < dims_.size() ? position % dims_[d].extent : position;
      if (d + 1 < dims_.size()) position /= dims_[d].extent;
      for (size_t k = 0; k < N; ++k) offsets[k] += index[d] * dims_[d].strides[k];
    }
    return offsets;
  }

  std::vector<Dim> dims_;  // Innermost first.
  int64_t size_;
};

// The walk over `shape` that follows dense operands as they are broadcast to it.
template <size_t N>
Walk<N> BroadcastWalk(const Shape& shape, std::array<Shape, N> operands) {
  for (Shape& operand : operands) operand = BroadcastStrides(operand, shape);
  return {shape, operands};
}

}  // namespace partita::cpu
