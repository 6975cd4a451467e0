#pragma once

#include <optional>
#include <vector>

#include "ops_info/fused/formula.h"
#include "program/program.h"

namespace partita::fusion {

// How an operand of shape `operand` is broadcast to `shape`, in a form that no reshaping changes:
// the strides of `shape` from which on it is repeated, then varies again, and so on. So a whole
// operand has {}, a scalar {1}, a bias {columns}, and a value for each row {1, columns}.
Shape RepeatsOf(const Shape& operand, const Shape& shape);

// A step that does the same at each of `count` positions.
struct Pointwise {
  struct Operand {
    DType dtype = DType::kFloat32;
    Shape repeats;
    int64_t count = 0;

    bool operator==(const Operand&) const = default;
  };

  int64_t count = 0;
  std::vector<Operand> operands;  // The step's reads, but for a random key.
  Formula formula;                // Its shape means nothing.
  int64_t summed_columns = 0;     // Of its summed results, if it has any.
  bool has_tuned_kernel = false;  // Alone, it gains nothing by being a formula.
};

// Nothing for a step that no formula expresses.
std::optional<Pointwise> AsPointwise(const Call& call);
// Only a copy that broadcasts.
std::optional<Pointwise> AsPointwise(const CopyStep& step);

}  // namespace partita::fusion
