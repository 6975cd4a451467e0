#pragma once

#include <cstdint>

#include "ops_info/attention_description.h"
#include "runtime/cuda/dnn_attention.h"
#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

// A call of Attention, AttentionGrad or a packed form of them, as kernels see it.
struct AttentionCall : AttentionDescription {
  explicit AttentionCall(const Call& call);

  AttentionOperands Name(const Operands& operands) const;
  // Sums the gradients of [batch, query_heads, queries, keys] to the bias's shape.
  AxesReduction BiasSums() const;
  // Those that any of the rank's queries may see, which are all that cuDNN is given.
  KeyRange SeenKeys() const { return mask.KeysOfRun(shape.first_query, queries, keys); }
  // The same work in cuDNN's terms, with the bias as AttentionStaging holds it, and without sinks.
  // Not for a form that runs in tiles or needs blocks.
  DnnAttentionShape ForDnn() const;

  AttentionShape shape;
};

}  // namespace partita::cuda
