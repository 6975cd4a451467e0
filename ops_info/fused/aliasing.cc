#include "ops_info/fused/aliasing.h"

#include "ops_info/fused/parts.h"
#include "ops_info/fused/update_rules.h"
#include "ops_info/op_info.h"

namespace partita {

bool MayShareBuffer(const Call& call, int input, int output) {
  if (call.inputs[input] != call.outputs[output]) return false;
  if (call.op == "Fused") return call.outputs[output].shape == call.attributes.Ints("shape");
  if (output != 0) return false;
  if (call.op == "FusedMatMul" || call.op == "Fp8MatMul") {
    return call.attributes.Flag("has_addend") && input + 1 == std::ssize(call.inputs);
  }
  if (call.op == "ExpertsWeightGrad") {
    return call.attributes.Flag("has_total") && input + 1 == std::ssize(call.inputs);
  }
  return InfoOf(call.op).MayOverwrite(input);
}

std::vector<std::optional<int>> HomesOf(const Call& call) {
  std::vector<std::optional<int>> homes(call.outputs.size());
  if (call.op == "FusedUpdate") {
    const UpdateOperands operands(call.attributes);
    for (int p = 0; p < operands.Parameters(call.inputs.size()); ++p) {
      for (int i = 0; i < operands.state; ++i)
        homes[operands.FirstOutput(p) + i] = operands.FirstInput(p) + i;
    }
  } else if (call.op == "AddInto" || call.op == "AddSquares" || call.op == "FusedSquares" ||
             IsUpdateRule(call.op)) {
    for (size_t i = 0; i < homes.size(); ++i) homes[i] = i;
  }
  return homes;
}

}  // namespace partita
