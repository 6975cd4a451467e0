#include "ops_info/ops/dims.h"

#include <string>

namespace partita {

Signature::Operand AddDims(Signature& signature, const Shape& shape, int whole_axis,
                           std::string_view prefix) {
  Signature::Operand dims;
  for (int d = 0; d < std::ssize(shape); ++d) {
    const FactorKind kind = d == whole_axis ? FactorKind::kWhole : FactorKind::kSplittable;
    dims.push_back({signature.Add(std::string(prefix) + std::to_string(d), shape[d], kind)});
  }
  return dims;
}

Signature::Operand AddWholeDims(Signature& signature, const Shape& shape, std::string_view prefix) {
  Signature::Operand dims = AddDims(signature, shape, -1, prefix);
  for (const Signature::Dim& dim : dims) signature.factors[dim[0]].kind = FactorKind::kWhole;
  return dims;
}

Signature::Operand BroadcastDims(const Shape& shape, const Shape& full_shape,
                                 const Signature::Operand& full) {
  const size_t skipped = full_shape.size() - shape.size();
  Signature::Operand dims(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == full_shape[skipped + d]) dims[d] = full[skipped + d];
  }
  return dims;
}

Signature BroadcastSignature(const OpTypes& types, int whole_axis) {
  const Shape& shape = types.outputs[0].shape;
  Signature signature;
  const Signature::Operand dims = AddDims(signature, shape, whole_axis);
  for (const TensorType& input : types.inputs) {
    signature.inputs.push_back(BroadcastDims(input.shape, shape, dims));
  }
  for (const TensorType& output : types.outputs) {
    signature.outputs.push_back(BroadcastDims(output.shape, shape, dims));
  }
  return signature;
}

}  // namespace partita
