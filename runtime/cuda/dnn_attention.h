#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "graph/dtype.h"
#include "runtime/cuda/dnn_target.h"

namespace partita::cuda {

// One pass of attention, in cuDNN's terms.
struct DnnAttentionShape {
  // In elements, with the dimensions in the order [batch, heads, rows, columns].
  struct View {
    std::array<int64_t, 4> extents = {};
    std::array<int64_t, 4> strides = {};
  };

  bool backward = false;
  DType dtype = DType::kBFloat16;
  View q, k, v, out;  // Each gradient lies as its tensor does.
  std::optional<View> bias;
  bool bias_gradient = false;
  float scale = 1;
  // Query i sees the keys up to i + this, or else all of them.
  std::optional<int> causal_offset;
  // If not 0, it sees only the last so many of those. The last query must then end at the last key.
  int window = 0;
  bool has_lengths = false;
  bool deterministic = true;
};

// Device memory, aligned to 16 bytes. What a pass does not use is null.
struct DnnAttentionOperands {
  const void *q, *k, *v, *bias;
  const void* out;     // These two are written by the forward pass and read by the backward one.
  const float* stats;  // The log-sum-exp, as a dense [batch, heads, queries].
  const void* dout;
  void *dq, *dk, *dv, *dbias;
  const int32_t *query_lengths, *key_lengths;  // For each item of the batch.
  void* workspace;
};

// cuDNN's fused attention.
class DnnAttention {
 public:
  // Asks cuDNN for an engine, which is quick.
  DnnAttention(const DnnTarget& target, const DnnAttentionShape& shape);
  ~DnnAttention();

  // Why cuDNN turned the shape down, or nothing.
  const std::string& refusal() const { return refusal_; }

  // Compiles the kernels, which takes about a second, and may also end in a refusal. The two
  // below need it to have succeeded.
  void Build();
  int64_t WorkspaceBytes() const;
  // Queues work on the handle's stream.
  void Run(const DnnAttentionOperands& operands) const;

 private:
  struct Graph;

  std::unique_ptr<Graph> graph_;
  std::string refusal_;
};

}  // namespace partita::cuda
