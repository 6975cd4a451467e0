#include "ops_info/ops/fused_info.h"

#include <algorithm>

#include "ops_info/fused/parts.h"
#include "ops_info/ops/dims.h"

namespace partita {
namespace {

void EvaluatePart(const Call& call, const Parts::Part& part, const std::vector<Array>& operands) {
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  for (size_t i = 0; i < part.reads.size(); ++i) {
    inputs.push_back(operands[part.reads[i]].Reshaped(call.inputs[i].shape));
  }
  for (const TensorType& type : call.outputs) outputs.emplace_back(WideOf(type.dtype), type.shape);
  InfoOf(call.op).Evaluate(call, inputs, outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    std::copy_n(outputs[i].data(), outputs[i].bytes(), operands[part.writes[i]].data());
  }
}

}  // namespace

Signature FusedInfo::Factors(const OpTypes& types) const {
  Signature signature;
  for (const TensorType& type : types.inputs) {
    const std::string prefix = fmt::format("x{}d", signature.inputs.size());
    signature.inputs.push_back(AddWholeDims(signature, type.shape, prefix));
  }
  for (const TensorType& type : types.outputs) {
    const std::string prefix = fmt::format("y{}d", signature.outputs.size());
    signature.outputs.push_back(AddWholeDims(signature, type.shape, prefix));
  }
  return signature;
}

void FusedInfo::Evaluate(const Call& call, const std::vector<Array>& inputs,
                         const std::vector<Array>& outputs) const {
  const Parts parts = PartsOf(call);
  std::vector<Array> operands = inputs;
  operands.insert(operands.end(), outputs.begin(), outputs.end());
  for (size_t i = operands.size(); i < parts.operands.size(); ++i) {
    operands.emplace_back(WideOf(parts.operands[i].dtype), parts.operands[i].shape);
  }
  for (const Parts::Part& part : parts.parts) {
    const Array& target = operands[part.writes[0]];
    if (const auto* plain = std::get_if<Call>(&part.action)) {
      EvaluatePart(*plain, part, operands);
    } else if (const auto* copy = std::get_if<StridedCopy>(&part.action)) {
      CopyOnHost(*copy, SizeOf(target.dtype()), operands[part.reads[0]].data(), target.data());
    } else {
      std::fill_n(target.data(), target.bytes(), std::byte{0});
    }
  }
}

void ExpectNarrowFloat(const TensorType& type, std::string_view role) {
  if (AccumulatorOf(type.dtype) != DType::kFloat32) {
    throw InputError("{} is {}, but must be a float of at most 32 bits", role, ToString(type));
  }
}

}  // namespace partita
