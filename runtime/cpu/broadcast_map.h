#pragma once

#include <array>

#include "graph/shape.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd/map.h"
#include "runtime/cpu/walk.h"

namespace partita::cpu {

// A vectorised function of N float operands, which are broadcast to its output.
template <size_t N>
class BroadcastMap {
 public:
  BroadcastMap(simd::Map map, const Shape& output, const std::array<Shape, N>& operands,
               int threads)
      : map_(map), walk_(BroadcastWalk(output, operands)), parallel_(threads, walk_.size(), 1) {}

  void Run(const std::array<simd::ConstFloats, N>& operands, simd::Floats out) const {
    parallel_.ForRanges([&](int64_t begin, int64_t end) {
      walk_.ForRuns(begin, end, [&](int64_t position, const auto& offsets, int64_t count) {
        std::array<simd::Source, N> sources;
        for (size_t k = 0; k < N; ++k)
          sources[k] = {operands[k] + offsets[k], walk_.steps()[k] == 0};
        map_(sources.data(), out + position, count);
      });
    });
  }

 private:
  simd::Map map_;
  Walk<N> walk_;
  Parallel parallel_;
};

}  // namespace partita::cpu
