#pragma once

// The operators that carry a state along the sequence, as their references, kernels and prices read
// them. ops_info/ops/scans.h says what they compute. nvcc reads this header.
//
// Each takes the float operands that its description lists, and then the documents' starts if there
// are any. Its gradient, whose name ends in "Grad", takes the result's gradient between the two,
// and gives the gradient of each float operand.

#include <cstdint>

#include "ops_info/ops/host_device.h"

namespace partita {

struct OpTypes;

// Which tokens follow another of their document. Tokens are counted over all rows.
struct TokenLinks {
  const int64_t* document_starts = nullptr;
  int64_t length = 1;

  PARTITA_HOST_DEVICE bool Follows(int64_t token) const {
    return (document_starts == nullptr ? 0 : document_starts[token]) < token % length &&
           token % length > 0;
  }

  // How many tokens of its document lie just before this one, or just after it, up to `most`.
  PARTITA_HOST_DEVICE int64_t Before(int64_t token, int64_t most) const {
    int64_t count = 0;
    while (count < most && Follows(token - count)) ++count;
    return count;
  }
  PARTITA_HOST_DEVICE int64_t After(int64_t token, int64_t most) const {
    const int64_t in_row = length - 1 - token % length;
    int64_t count = 0;
    while (count < most && count < in_row && Follows(token + count + 1)) ++count;
    return count;
  }
};

struct ScanDescription {
  ScanDescription(const OpTypes& types, int operands, bool backward);

  PARTITA_HOST_DEVICE int64_t tokens() const { return batch * length; }
  int result_gradient_input() const { return operands; }
  int starts_input() const { return operands + (backward ? 1 : 0); }

  // From the addresses of the call's inputs.
  TokenLinks LinksOf(const void* const* inputs) const {
    return {has_documents ? static_cast<const int64_t*>(inputs[starts_input()]) : nullptr, length};
  }

  int operands;
  bool backward;
  bool has_documents;
  int64_t batch;
  int64_t length;
};

struct LinearAttentionDescription : ScanDescription {
  enum Operand : uint8_t { kQueries, kKeys, kValues, kLogDecays, kRates, kOperands };

  LinearAttentionDescription(const OpTypes& types, bool backward);

  PARTITA_HOST_DEVICE int64_t heads() const { return key_heads * group; }

  int64_t key_heads;
  int64_t group;  // The heads of values that share one head of queries and keys.
  int64_t key_width;
  int64_t value_width;
  int64_t decays;  // Of one head at one token: 1, or `key_width`.
  bool delta;
};

struct SelectiveScanDescription : ScanDescription {
  enum Operand : uint8_t { kInput, kSteps, kExponents, kWrites, kReads, kOperands };

  SelectiveScanDescription(const OpTypes& types, bool backward);

  int64_t channels;
  int64_t states;  // Of each channel.
};

struct CausalConvDescription : ScanDescription {
  enum Operand : uint8_t { kInput, kWeight, kOperands };

  CausalConvDescription(const OpTypes& types, bool backward);

  // The taps that reach a token of the same document, counted from the one for the token itself.
  PARTITA_HOST_DEVICE int64_t TapsBack(const TokenLinks& links, int64_t token) const {
    return links.Before(token, (taps - 1) * dilation) / dilation + 1;
  }
  PARTITA_HOST_DEVICE int64_t TapsAhead(const TokenLinks& links, int64_t token) const {
    return links.After(token, (taps - 1) * dilation) / dilation + 1;
  }

  int64_t channels;
  int64_t taps;
  int64_t dilation;
};

}  // namespace partita
