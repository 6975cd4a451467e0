#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops_info/op_info.h"

namespace partita {

// Attention in any of its four forms.
struct AttentionCase {
  int64_t batch = 1;
  int64_t queries = 1;
  int64_t keys = queries;
  int64_t query_heads = 1;
  int64_t key_heads = query_heads;
  int64_t width = 8;
  bool causal = false;
  bool packed = false;  // It needs as many keys as queries.
  Shape bias;           // Empty for none.
  bool trains_bias = false;
  double dropout = 0;
  int64_t window = 0;
  int64_t document_length = 0;  // On average; 0 for no documents.
  double cap = 0;
  bool has_sinks = false;
  std::vector<std::string> flags;

  std::string Op(bool backward) const;
  Sample ToSample(bool backward) const;
  Call ToCall(bool backward, DType dtype = DType::kBFloat16) const;
};

// A square convolution, padded to keep its size at a stride of 1.
struct ConvolutionCase {
  int64_t batch, side, inputs, outputs, kernel, stride;
  int64_t groups = 1;

  // Conv, ConvGradInput and ConvGradWeight.
  std::vector<Call> ToCalls(DType dtype, const std::vector<std::string>& flags = {}) const;
};

// A layer of gated experts, whose ids are drawn evenly from a range.
struct ExpertsCase {
  int64_t tokens = 5;
  int64_t choices = 2;
  int64_t experts = 3;
  int64_t inner = 8;
  int64_t width = 16;
  bool has_biases = false;
  int64_t least_id = 0;
  int64_t most_id = experts - 1;

  Sample ToSample() const;
};

}  // namespace partita
