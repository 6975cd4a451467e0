#pragma once

// Parts from which to write OpInfo::Factors.

#include <string_view>

#include "ops_info/call.h"
#include "ops_info/signature.h"

namespace partita {

// Adds a factor for each dimension, named d0, d1 and so on. All are splittable but `whole_axis`.
Signature::Operand AddDims(Signature& signature, const Shape& shape, int whole_axis = -1,
                           std::string_view prefix = "d");

// The same, all whole.
Signature::Operand AddWholeDims(Signature& signature, const Shape& shape, std::string_view prefix);

// The dimensions of an operand of `shape` that broadcasts to one of `full_shape` and `full` dims.
Signature::Operand BroadcastDims(const Shape& shape, const Shape& full_shape,
                                 const Signature::Operand& full);

// For an operator whose operands all broadcast to its first output's shape.
Signature BroadcastSignature(const OpTypes& types, int whole_axis = -1);

}  // namespace partita
