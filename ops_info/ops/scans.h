#pragma once

// Layers that carry a state along the sequence. In each, `document_starts` is empty or as
// Attention's, and the state is zero wherever a row or a document starts.

#include <cstdint>

#include "ops_info/builder.h"

namespace partita {

struct LinearAttentionOptions {
  // [batch, sequence, value heads, 1 or key width], in float32.
  Value log_decays;
  // [batch, sequence, value heads], in float32.
  Value rates;
  // The delta rule writes only what the state does not already give for the key.
  bool delta = false;
  Value document_starts;
};

// Each head of values has a state S of [key width, value width]. At each token, in this order:
//   S *= exp(log_decay);  S += key * rate * (delta ? value - key . S : value);  result = query . S
// Operands and result are [batch, sequence, heads, width]. Queries and keys may have fewer heads,
// each serving a run of value heads. Without `delta`, this is Mamba-2's scan.
Value LinearAttention(Value query, Value key, Value value, const LinearAttentionOptions& options);

// Mamba's scan. Each channel has a vector h of states, and at each token:
//   h = exp(step * exponents) * h + writes * x;  result = reads . h
// `x` and `steps` are [batch, sequence, channels], `exponents` is [channels, states], and `writes`
// and `reads` are [batch, sequence, states]. `steps` and `exponents` are in float32.
Value SelectiveScan(Value x, Value steps, Value exponents, Value writes, Value reads,
                    Value document_starts = {});

// Convolves each channel of `x`, which is [batch, sequence, channels], with its own row of
// `weight`, which is [channels, taps]. The last tap is for the token itself.
Value CausalConv(Value x, Value weight, int64_t dilation = 1, Value document_starts = {});

}  // namespace partita
