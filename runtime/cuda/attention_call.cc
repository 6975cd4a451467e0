#include "runtime/cuda/attention_call.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "graph/arithmetic.h"
#include "graph/error.h"
#include "ops_info/fused/parts.h"
#include "runtime/cuda/geometry.h"

namespace partita::cuda {
namespace {

// cuDNN's backward kernels take keys this many at a time. Some versions leave the end of a last,
// partial tile unmasked unless they are told the lengths, and that overflows for very low scores.
constexpr int64_t kDnnTile = 128;
constexpr int64_t kAlignedElements = 8;

Shape ScoresOf(const AttentionShape& shape) {
  return {shape.batch, shape.query_heads, shape.queries, shape.keys};
}

AttentionShape ShapeOf(const Call& plain, bool packed) {
  const Shape& q = plain.inputs[0].shape;
  const Shape& v = plain.inputs[2].shape;
  const Shard& shard = plain.input_shards[0];
  const int64_t packed_pitch = (q[2] + 2 * v[2]) * q[3];
  AttentionShape shape = {.batch = q[0],
                          .queries = q[1],
                          .keys = v[1],
                          .query_heads = q[2],
                          .key_heads = v[2],
                          .width = q[3],
                          .value_width = v[3],
                          .query_pitch = packed ? packed_pitch : q[2] * q[3],
                          .key_pitch = packed ? packed_pitch : v[2] * q[3],
                          .value_pitch = packed ? packed_pitch : v[2] * v[3],
                          .scale = static_cast<float>(plain.attributes.Float("scale")),
                          .causal = plain.attributes.Flag("causal"),
                          .first_query = shard.Begin(1),
                          .has_bias = plain.attributes.Flag("has_bias")};
  if (const double rate = plain.attributes.Float("dropout"); rate > 0) {
    const Shard rows = {{shard.dims[0], shard.dims[2], shard.dims[1]}};
    shape.dropout = MaskOf(rows, rate, plain.attributes.Int("stream"));
  }
  return shape;
}

}  // namespace

AttentionCall::AttentionCall(const Call& call)
    : dtype(call.inputs[0].dtype),
      backward(call.op.ends_with("Grad")),
      packed(call.op.starts_with("AttentionPacked")),
      deterministic(!call.attributes.Flag("may_vary")),
      bias_gradient(backward && call.attributes.Flag("bias_gradient")) {
  const Call plain = packed ? UnpackedAttention(call) : call;
  shape = ShapeOf(plain, packed);
  if (!shape.has_bias) return;
  bias_shape = plain.inputs[backward ? 6 : 3].shape;
  std::ranges::copy(BroadcastStrides(bias_shape, ScoresOf(shape)), shape.bias_strides);
}

AttentionOperands AttentionCall::Name(const Operands& operands) const {
  const int64_t key_offset = shape.query_heads * shape.width * SizeOf(dtype);
  const int64_t value_offset = key_offset + shape.key_heads * shape.width * SizeOf(dtype);
  const auto within = [](auto array, int64_t offset) {
    void* const start = const_cast<void*>(array.data);
    array.data = static_cast<std::byte*>(start) + offset;
    return array;
  };
  const auto read_only = [](In array) { return Out{const_cast<void*>(array.data), array.dtype}; };
  AttentionOperands named = {.stream = operands.stream, .workspace = operands.workspace};
  int in = 0;
  int out = 0;
  named.q = operands.in[in++];
  named.k = packed ? within(named.q, key_offset) : operands.in[in++];
  named.v = packed ? within(named.q, value_offset) : operands.in[in++];
  named.out = backward ? read_only(operands.in[in++]) : operands.out[out++];
  named.lse = backward ? read_only(operands.in[in++]) : operands.out[out++];
  if (backward) {
    named.dout = operands.in[in++];
    named.dq = operands.out[out++];
    named.dk = packed ? within(named.dq, key_offset) : operands.out[out++];
    named.dv = packed ? within(named.dq, value_offset) : operands.out[out++];
  }
  if (bias_gradient) named.dbias = operands.out[out];
  if (shape.has_bias) named.bias = operands.in[in++];
  if (shape.dropout.rate > 0) named.key = operands.in[in];
  return named;
}

AxesReduction AttentionCall::BiasSums() const {
  if (!bias_gradient) return {};
  std::vector<int64_t> axes;
  for (int64_t d = 0; d < std::ssize(bias_shape); ++d) {
    if (bias_shape[d] == 1) axes.push_back(d);
  }
  return ReductionOver(ScoresOf(shape), axes);
}

DnnAttentionShape AttentionCall::ForDnn() const {
  PARTITA_CHECK(shape.dropout.rate == 0);
  const int64_t keys =
      shape.causal ? std::min(shape.keys, shape.first_query + shape.queries) : shape.keys;
  const auto of_queries = [&](int64_t width, int64_t pitch) -> DnnAttentionShape::View {
    return {{shape.batch, shape.query_heads, shape.queries, width},
            {shape.queries * pitch, width, pitch, 1}};
  };
  const auto of_keys = [&](int64_t width, int64_t pitch) -> DnnAttentionShape::View {
    return {{shape.batch, shape.key_heads, keys, width}, {shape.keys * pitch, width, pitch, 1}};
  };
  DnnAttentionShape dnn = {
      .backward = backward,
      .dtype = dtype,
      .q = of_queries(shape.width, shape.query_pitch),
      .k = of_keys(shape.width, shape.key_pitch),
      .v = of_keys(shape.value_width, shape.value_pitch),
      .out = of_queries(shape.value_width, shape.query_heads * shape.value_width),
      .bias_gradient = bias_gradient,
      .scale = shape.scale,
      .has_lengths = keys % kDnnTile != 0 || shape.queries % kDnnTile != 0,
      .deterministic = deterministic || !backward};
  // Where even the first query sees every key, there is nothing to mask.
  if (shape.causal && shape.first_query < keys - 1) dnn.causal_offset = shape.first_query;
  if (shape.has_bias) {
    // A trained bias goes in full, as cuDNN may sum its gradient with atomics and in 16 bits.
    const Shape extents = bias_gradient ? ScoresOf(shape) : bias_shape;
    // It refuses a gradient whose rows are padded.
    const int64_t pitch = bias_gradient ? keys : RoundUp(keys, kAlignedElements);
    dnn.bias = {{extents[0], extents[1], extents[2], keys},
                {extents[1] * extents[2] * pitch, extents[2] * pitch, pitch, 1}};
  }
  return dnn;
}

}  // namespace partita::cuda
