#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/strided_copy.h"
#include "ops_info/call.h"

namespace partita {

// The most parameters of a FusedUpdate, and the most vectors of a FusedSquares.
inline constexpr int kMostFusedTensors = 32;

// A fused operator as plainer ones. It is the operator's reference, and how a back end runs it that
// has no kernel of its own for it.
struct Parts {
  struct Zeroes {};

  struct Part {
    std::variant<Call, StridedCopy, Zeroes> action;
    std::vector<int> reads;
    std::vector<int> writes;
  };

  // The call's inputs, its outputs, and then temporaries. A part may view one in another shape.
  std::vector<TensorType> operands;
  std::vector<Part> parts;
};

// True of every fused operator but Fused itself.
bool HasParts(std::string_view op);
Parts PartsOf(const Call& call);

// The Attention or AttentionGrad that an AttentionPacked or AttentionPackedGrad amounts to. Its
// queries, keys and values follow each other along the packed operand's heads.
Call UnpackedAttention(const Call& call);

// How many operands a FusedUpdate has for each parameter.
struct UpdateOperands {
  explicit UpdateOperands(const Attributes& attributes);

  // Of a parameter's weight. Its moments follow, and then its gradient or its copy.
  int FirstInput(int parameter) const { return 2 + parameter * (state + 1); }
  int FirstOutput(int parameter) const { return parameter * (state + (copy ? 1 : 0)); }
  int Parameters(size_t inputs) const { return (inputs - 2) / (state + 1); }

  int state = 1;  // The weight and its moments.
  std::optional<DType> copy;
};

}  // namespace partita
