#pragma once

#include <cstdint>

#include "graph/dtype.h"

// The vectorised loops under the CPU kernels. Each picks its instruction set when it is called,
// runs on the calling thread, computes in f32, and gives an element the same result wherever in a
// vector it falls.
namespace partita::cpu::simd {

// The most lanes that a vector has, on any processor.
inline constexpr int64_t kMaxLanes = 16;

// Points at elements of f16, bf16 or f32.
struct Floats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  Floats operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * (IsHalf(dtype) ? 2 : 4), dtype};
  }
};

struct ConstFloats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  ConstFloats operator+(int64_t elements) const {
    return {static_cast<const char*>(data) + elements * (IsHalf(dtype) ? 2 : 4), dtype};
  }
};

}  // namespace partita::cpu::simd
