#include "tests/support/samples.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ops_info/attention_description.h"
#include "tests/support/arrays.h"

namespace partita {
namespace {

std::vector<TensorType> InputTypes(const Sample& sample) {
  std::vector<TensorType> types;
  for (const Sample::Input& input : sample.inputs) types.push_back(input.type);
  return types;
}

// Makes valid starts of random numbers: each 0 starts a document.
void MakeDocumentStarts(const Array& numbers) {
  const int64_t length = numbers.shape()[1];
  const std::span<int64_t> starts = numbers.values<int64_t>();
  for (int64_t i = 0; i < numbers.size(); ++i) {
    starts[i] = i % length == 0 || starts[i] == 0 ? i % length : starts[i - 1];
  }
}

// The forward operator's inputs come first, `count` of them before its results.
void SetAttentionResults(const std::string& op, int count, const Sample& gradient,
                         std::vector<Array>& inputs) {
  Sample forward = gradient;
  std::vector<Array> forward_inputs = inputs;
  forward.inputs.erase(forward.inputs.begin() + count, forward.inputs.begin() + count + 3);
  forward_inputs.erase(forward_inputs.begin() + count, forward_inputs.begin() + count + 3);
  std::ranges::copy(EvaluateReference(CallOf(op, forward), forward_inputs), inputs.begin() + count);
}

void CutOperands(const std::vector<Signature::Operand>& operands, const std::vector<Span>& spans,
                 std::vector<TensorType>& types, std::vector<Shard>& shards) {
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t d = 0; d < operands[i].size(); ++d) {
      shards[i].dims[d].clear();
      for (const int factor : operands[i][d]) shards[i].dims[d].push_back(spans[factor]);
    }
    types[i].shape = shards[i].LocalShape();
  }
}

}  // namespace

std::optional<Sample> WithFloatType(const std::string& op, const Sample& sample, DType dtype) {
  const OpInfo& info = InfoOf(op);
  std::vector<int> floats;
  std::vector<int> narrowable;
  for (int i = 0; i < std::ssize(sample.inputs); ++i) {
    if (sample.inputs[i].type.dtype != DType::kFloat32) continue;
    floats.push_back(i);
    if (info.AutocastOf(sample.attributes, i) != Autocast::kHigh) narrowable.push_back(i);
  }
  if (floats.empty()) return std::nullopt;
  Sample result = sample;
  for (const int i : IsHalf(dtype) && !narrowable.empty() ? narrowable : floats) {
    result.inputs[i].type.dtype = dtype;
  }
  try {
    info.Infer(result.attributes, InputTypes(result));
  } catch (const InputError&) {
    return std::nullopt;
  }
  return result;
}

Call CallOf(const std::string& op, const Sample& sample) {
  const std::vector<TensorType> inputs = InputTypes(sample);
  return WholeCall(op, {sample.attributes, inputs, InfoOf(op).Infer(sample.attributes, inputs)});
}

std::vector<Array> RandomInputs(const std::string& op, const Sample& sample, uint64_t seed) {
  std::vector<Array> inputs;
  for (const auto& [type, low, high] : sample.inputs) {
    inputs.push_back(RandomArray(type, seed * 1000 + inputs.size(), low, high));
  }
  if (InfoOf(op).Family() == KernelFamily::kAttention) {
    const AttentionInputs at = AttentionFormOf(sample.attributes).InputsOf(AttentionPassOf(op));
    if (at.document_starts) MakeDocumentStarts(inputs[*at.document_starts]);
  }
  if (op == "AttentionGrad") SetAttentionResults("Attention", 3, sample, inputs);
  if (op == "AttentionPackedGrad") SetAttentionResults("AttentionPacked", 1, sample, inputs);
  return inputs;
}

Call LocalCall(const Call& whole, const std::vector<Span>& spans) {
  const Signature signature = InfoOf(whole.op).Factors(whole);
  Call local = whole;
  CutOperands(signature.inputs, spans, local.inputs, local.input_shards);
  CutOperands(signature.outputs, spans, local.outputs, local.output_shards);
  return local;
}

std::vector<Call> SplitCall(const Call& whole, int factor, int parts) {
  std::vector<Span> spans;
  for (const Factor& f : InfoOf(whole.op).Factors(whole).factors)
    spans.push_back({f.size, 0, f.size});
  Span& span = spans[factor];
  std::vector<Call> calls;
  for (int part = 0; part < parts; ++part) {
    span.size = span.extent / parts + (part < span.extent % parts ? 1 : 0);
    if (span.size > 0) calls.push_back(LocalCall(whole, spans));
    span.begin += span.size;
  }
  return calls;
}

std::vector<Array> LocalInputs(const Call& local, const std::vector<Array>& whole_inputs) {
  std::vector<Array> inputs;
  for (size_t i = 0; i < whole_inputs.size(); ++i) {
    inputs.push_back(ExtractShard(whole_inputs[i], local.input_shards[i]));
  }
  return inputs;
}

std::string Describe(const Call& call) {
  std::vector<std::string> types;
  for (const TensorType& type : call.inputs) types.push_back(ToString(type));
  return fmt::format("{}({}) {}", call.op, fmt::join(types, ", "), call.attributes.ToString());
}

}  // namespace partita
