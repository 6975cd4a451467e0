#pragma once

// The small kernels around cuDNN's attention, which bring operands into its form and back.

#include <cstdint>

#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/reduction.h"

namespace partita::cuda {

// What cuDNN reads and writes in the workspace. What a call does not need is null.
struct AttentionStaging {
  int64_t keys = 0;        // Those that any query sees, which are all that cuDNN is given.
  float* stats = nullptr;  // The log-sum-exp, as [batch, heads, queries].
  int32_t* query_lengths = nullptr;
  int32_t* key_lengths = nullptr;

  // The bias and its gradient are [bias_extents..., keys], with rows `bias_pitch` apart.
  Out bias, dbias;
  int64_t bias_extents[3] = {};
  int64_t bias_pitch = 0;

  int64_t BiasCount() const {
    return bias_extents[0] * bias_extents[1] * bias_extents[2] * bias_pitch;
  }
};

// Before either pass.
void LaunchAttentionPrologue(const AttentionOperands& operands, const AttentionShape& shape,
                             const AttentionStaging& staging);
// After the forward pass: writes lse, zeroes the output of queries that saw no key, and gives the
// sinks their share.
void LaunchAttentionEpilogue(const AttentionOperands& operands, const AttentionShape& shape,
                             const AttentionStaging& staging);
// After the backward pass. `sums` reduces [bias_extents..., shape.keys] to the bias's shape.
void LaunchStagedBiasGrad(const AttentionOperands& operands, const AttentionShape& shape,
                          const AttentionStaging& staging, const AxesReduction& sums,
                          void* workspace);

}  // namespace partita::cuda
