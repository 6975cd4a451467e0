#pragma once

// Checks for OpInfo::Infer. Each throws InputError, calling the operand by its `role`.

#include <cstddef>
#include <string_view>
#include <vector>

#include "graph/attributes.h"
#include "graph/shape.h"

namespace partita {

void ExpectCount(const std::vector<TensorType>& inputs, size_t count);

void ExpectFloat(const TensorType& type, std::string_view role);
// A float or int64.
void ExpectNumber(const TensorType& type, std::string_view role);
void ExpectDType(const TensorType& type, DType dtype, std::string_view role);
void ExpectType(const TensorType& type, const TensorType& expected, std::string_view role);

void ExpectRank(const TensorType& type, size_t rank, std::string_view role);
void ExpectRankAtLeast(const TensorType& type, size_t rank, std::string_view role);
// It may have fewer dimensions than `shape`.
void ExpectBroadcastsTo(const TensorType& type, const Shape& shape, std::string_view role);

// No extent is negative, and the size in bytes fits an int64.
void ExpectValidShape(const Shape& shape);

// The attribute "axis", which must be one of `type`'s and not negative.
int CheckedAxis(const Attributes& attributes, const TensorType& type);

}  // namespace partita
