#pragma once

// Short ways to write the inputs of OpInfo::Samples. Tests also run the float32 ones in the other
// float types.

#include <utility>

#include "ops_info/op_info.h"

namespace partita {

inline Sample::Input Floats(Shape shape, double low = -1, double high = 1) {
  return {{DType::kFloat32, std::move(shape)}, low, high};
}

inline Sample::Input Doubles(Shape shape, double low = -1, double high = 1) {
  return {{DType::kFloat64, std::move(shape)}, low, high};
}

inline Sample::Input Ints(Shape shape, double low = -9, double high = 9) {
  return {{DType::kInt64, std::move(shape)}, low, high};
}

inline Sample::Input Bools(Shape shape) { return {{DType::kBool, std::move(shape)}, 0, 1}; }

}  // namespace partita
