#pragma once

#include <utility>
#include <vector>

#include "ops_info/fused/formula.h"

namespace partita {

// Writes a call as a formula, for OpInfo::AsFormula. The first values are the call's inputs.
class FormulaBuilder : public Formula {
 public:
  using Kind = Instruction::Kind;

  explicit FormulaBuilder(const Call& call) : call_(call) { inputs = call.inputs.size(); }

  // The call's outputs are these values.
  Formula Yields(const std::vector<int>& values) {
    return Finish(call_.outputs[0].shape, values, /*summed=*/false);
  }
  // They are sums of these values, which have the first input's shape.
  Formula YieldsSumsOf(const std::vector<int>& values) {
    return Finish(call_.inputs[0].shape, values, /*summed=*/true);
  }

 private:
  Formula Finish(const Shape& positions, const std::vector<int>& values, bool summed) {
    shape = positions;
    for (size_t i = 0; i < values.size(); ++i) {
      results.push_back({values[i], call_.outputs[i].dtype, summed});
    }
    return std::move(*this);
  }

  const Call& call_;
};

}  // namespace partita
