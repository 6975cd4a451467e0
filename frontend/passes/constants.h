#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ops_info/builder.h"

namespace partita::frontend {

// No constant is folded or evaluated whole beyond this many elements.
inline constexpr int64_t kMaxFoldedElements = int64_t{1} << 24;

// `array` with extent 1 in each dimension along which it does not vary.
Array Compacted(const Array& array);

// Gives a parameter's values, if they may be taken as fixed.
using ParameterValues = std::function<std::optional<Array>(const Tensor& parameter)>;

// Computes `value` with the reference, if it depends on constants alone and neither it nor any
// step on the way has more than `max_elements`.
std::optional<Array> EvaluateConstant(Value value, int64_t max_elements,
                                      const ParameterValues& parameters = nullptr);

}  // namespace partita::frontend
