#pragma once

#include <string_view>
#include <vector>

#include "ops_info/op_info.h"

namespace partita {

// An operator that only the fusion pass makes. That comes after differentiation and sharding, so it
// has no gradient and is not split. Its reference evaluates its parts (fused/parts.h).
class FusedInfo : public OpInfo {
 public:
  Signature Factors(const OpTypes& types) const override;
  void Evaluate(const Call& call, const std::vector<Array>& inputs,
                const std::vector<Array>& outputs) const override;
  bool Differentiable(int input) const override { return false; }
};

// A float type that kernels compute on in float32.
void ExpectNarrowFloat(const TensorType& type, std::string_view role);

}  // namespace partita
