#pragma once

// Turns the registry's samples into calls and data, for tests that walk it.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops_info/op_info.h"

namespace partita {

// The sample with `dtype` for float32, but for the statistics and totals that stay float32 beside
// 16-bit operands. Nothing if the operator refuses that type, or the sample has no float32.
std::optional<Sample> WithFloatType(const std::string& op, const Sample& sample, DType dtype);

// The call on whole operands.
Call CallOf(const std::string& op, const Sample& sample);

// AttentionGrad's `out` and `lse` are Attention's own, as kernels may assume.
std::vector<Array> RandomInputs(const std::string& op, const Sample& sample, uint64_t seed = 1);

// The call of a rank that holds `spans[f]` of each factor f of the whole call's signature.
Call LocalCall(const Call& whole, const std::vector<Span>& spans);

// The calls of `parts` ranks that share one factor, as evenly as they can. Ranks left with nothing
// have none.
std::vector<Call> SplitCall(const Call& whole, int factor, int parts);

// What the rank of a local call holds of the whole inputs.
std::vector<Array> LocalInputs(const Call& local, const std::vector<Array>& whole_inputs);

// Such as "Softmax(float32[3,5]) axis=1".
std::string Describe(const Call& call);

}  // namespace partita
