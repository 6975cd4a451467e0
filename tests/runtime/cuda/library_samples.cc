#include "tests/runtime/cuda/library_samples.h"

#include <cmath>

#include "ops_info/experts_description.h"
#include "ops_info/ops/sample_inputs.h"
#include "tests/support/samples.h"

namespace partita {

std::string AttentionCase::Op(bool backward) const {
  return std::string("Attention") + (packed ? "Packed" : "") + (backward ? "Grad" : "");
}

Sample AttentionCase::ToSample(bool backward) const {
  const Sample::Input q = Floats({batch, queries, query_heads, width});
  const Sample::Input k = Floats({batch, keys, key_heads, width});
  Sample sample = {{q, k, k},
                   {{"scale", 0.25},
                    {"causal", causal},
                    {"has_bias", !bias.empty()},
                    {"bias_gradient", backward && trains_bias},
                    {"dropout", dropout},
                    {"stream", 3},
                    {"window", window},
                    {"has_documents", document_length > 0},
                    {"cap", cap},
                    {"has_sinks", has_sinks && !backward},
                    {"query_heads", query_heads}}};
  for (const std::string& flag : flags) sample.attributes.Set(flag, 1);
  if (packed) sample.inputs = {Floats({batch, queries, query_heads + 2 * key_heads, width})};
  if (backward)
    sample.inputs.insert(sample.inputs.end(), {q, Floats({batch, queries, query_heads}), q});
  if (!bias.empty()) sample.inputs.push_back(Floats(bias));
  if (dropout > 0) sample.inputs.push_back(Ints({3}, 0, 99));
  if (document_length > 0) sample.inputs.push_back(Ints({batch, queries}, 0, document_length - 1));
  if (has_sinks && !backward) sample.inputs.push_back(Floats({query_heads}, -2, 4));
  return sample;
}

Call AttentionCase::ToCall(bool backward, DType dtype) const {
  const Sample sample = ToSample(backward);
  return CallOf(Op(backward),
                IsHalf(dtype) ? WithFloatType(Op(backward), sample, dtype).value() : sample);
}

std::vector<Call> ConvolutionCase::ToCalls(DType dtype,
                                           const std::vector<std::string>& flags) const {
  const auto twice = [](int64_t value) { return Shape{value, value}; };
  Attributes window = {{"strides", twice(stride)},
                       {"dilations", twice(1)},
                       {"pads_before", twice(kernel / 2)},
                       {"pads_after", twice(kernel / 2)},
                       {"kernel", twice(kernel)},
                       {"spatial", twice(side)},
                       {"groups", groups}};
  for (const std::string& flag : flags) window.Set(flag, 1);
  const TensorType x = {dtype, {batch, side, side, inputs}};
  const TensorType w = {dtype, {outputs, inputs / groups, kernel, kernel}};
  const TensorType y = InfoOf("Conv").Infer(window, {x, w})[0];
  return {WholeCall("Conv", {window, {x, w}, {y}}),
          WholeCall("ConvGradInput", {window, {y, w}, {x}}),
          WholeCall("ConvGradWeight", {window, {y, x}, {w}})};
}

Sample ExpertsCase::ToSample() const {
  const double bound = 2 / std::sqrt(width);  // The projections are then of order 1.
  const ExpertsActivation gated = ExpertsActivationOf(InfoOf("Experts").Samples()[0].attributes);
  Sample sample = {{Floats({tokens, width}), Ints({tokens, choices}, least_id, most_id),
                    Floats({tokens, choices}), Floats({experts, 2, inner, width}, -bound, bound),
                    Floats({experts, width, inner})},
                   AttributesOf(ExpertsForm{experts, has_biases}, AttributesOf(gated))};
  if (has_biases)
    sample.inputs.insert(sample.inputs.end(),
                         {Floats({experts, 2, inner}), Floats({experts, width})});
  return sample;
}

}  // namespace partita
