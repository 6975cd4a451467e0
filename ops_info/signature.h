#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/reduction.h"

namespace partita {

enum class FactorKind : uint8_t {
  kSplittable,
  // Splittable, but only into contiguous ranges: kernels that turn global indices into local ones
  // then need nothing but Shard::Begin. It must be the only factor of its dimensions.
  kContiguous,
  kWhole,
};

struct Factor {
  std::string name;  // Short, and unique in its signature.
  int64_t size = 1;
  FactorKind kind = FactorKind::kSplittable;
};

// An operator's factors, as in an einsum. A splittable factor is free for an output that has it
// and reduced for one that lacks it: splitting it leaves that output partial.
//
// The promise of a signature: if every operand is cut to the same span of a splittable factor, the
// operator, with unchanged attributes, computes that span (or part) of each output. So kernels
// take sizes from their operands' local shapes, never from attributes.
struct Signature {
  // The factors of one dimension, outermost first, as indices into `factors`. A dimension with
  // none is never split; a broadcast dimension of 1 has none.
  using Dim = std::vector<int>;
  using Operand = std::vector<Dim>;

  std::vector<Factor> factors;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  Reduction reduction = Reduction::kSum;

  // Returns the new factor's index.
  int Add(std::string name, int64_t size, FactorKind kind = FactorKind::kSplittable);
};

// Such as "(b m k),(k n) -> (b m n)". "*" joins a product, "!" marks a whole factor, and "_"
// stands for a dimension without factors.
std::string ToString(const Signature& signature);

}  // namespace partita
