#include "ops_info/fused/aliasing.h"

#include "ops_info/op_info.h"

namespace partita {

bool MayShareBuffer(const Call& call, int input, int output) {
  if (call.inputs[input] != call.outputs[output]) return false;
  if (call.op == "Fused") return call.outputs[output].shape == call.attributes.Ints("shape");
  if (output != 0) return false;
  if (call.op == "FusedMatMul") {
    return call.attributes.Flag("has_addend") && input + 1 == std::ssize(call.inputs);
  }
  return InfoOf(call.op).MayOverwrite(input);
}

}  // namespace partita
