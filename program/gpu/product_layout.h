#pragma once

#include <cstdint>
#include <optional>

#include "graph/strided_copy.h"
#include "ops_info/call.h"

namespace partita {

// How a GPU takes a MatMul or a FusedMatMul: as `batch` dense row-major products [m,k] x [k,n].
// An operand goes through the workspace if its letters are in no such order, or if tensor cores
// need its rows padded to a multiple of 16 bytes.
struct ProductLayout {
  struct Staged {
    StridedCopy copy;    // From the operand to its place.
    int64_t offset = 0;  // Of that place, in bytes.
    // The targets of this are padding that takes part in sums, and must be zero.
    std::optional<StridedCopy> padding;
  };

  explicit ProductLayout(const Call& call);

  bool swapped = false;  // a is the second input.
  int64_t batch = 1;
  int64_t m = 1;  // These three count the padding.
  int64_t n = 1;
  int64_t k = 1;
  bool a_transposed = false;  // Stored as [k,m].
  bool b_transposed = false;  // Stored as [n,k].
  std::optional<Staged> a, b, c, bias;
  int64_t staged_bytes = 0;
};

}  // namespace partita
