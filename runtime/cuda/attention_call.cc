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

// `shard` is the queries'.
AttentionShape ShapeOf(const AttentionDescription& attention, const Shard& shard) {
  const auto pitch = [&](int64_t heads, int64_t width) {
    return (attention.packed ? attention.query_heads() + 2 * attention.key_heads : heads) * width;
  };
  AttentionShape shape = {.batch = attention.batch,
                          .queries = attention.queries,
                          .keys = attention.keys,
                          .query_heads = attention.query_heads(),
                          .key_heads = attention.key_heads,
                          .width = attention.width,
                          .value_width = attention.value_width,
                          .query_pitch = pitch(attention.query_heads(), attention.width),
                          .key_pitch = pitch(attention.key_heads, attention.width),
                          .value_pitch = pitch(attention.key_heads, attention.value_width),
                          .scale = static_cast<float>(attention.scale),
                          .mask = attention.mask,
                          .first_query = shard.Begin(1),
                          .has_bias = attention.has_bias};
  if (attention.cap != 0) {
    shape.cap = attention.cap;
    shape.scale_over_cap = attention.scale / attention.cap;
  }
  if (attention.drops()) {
    const Shard rows = {{shard.dims[0], shard.dims[2], shard.dims[1]}};
    shape.dropout = MaskOf(rows, attention.dropout, attention.dropout_stream);
  }
  if (attention.has_bias) {
    std::ranges::copy(BroadcastStrides(attention.bias, ScoresOf(shape)), shape.bias_strides);
  }
  return shape;
}

}  // namespace

AttentionCall::AttentionCall(const Call& call)
    : AttentionDescription(call),
      shape(ShapeOf(*this, (packed ? UnpackedAttention(call) : call).input_shards[0])) {}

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
  if (trains_bias) named.dbias = operands.out[out];
  if (input_at.bias) named.bias = operands.in[*input_at.bias];
  if (input_at.random_key) named.key = operands.in[*input_at.random_key];
  // With all of these, the gradient has more inputs than `in` holds.
  if (input_at.document_starts) {
    named.document_starts = static_cast<const int64_t*>(operands.all_in[*input_at.document_starts]);
  }
  if (input_at.sinks) named.sinks = static_cast<const float*>(operands.all_in[*input_at.sinks]);
  return named;
}

AxesReduction AttentionCall::BiasSums() const {
  if (!trains_bias) return {};
  std::vector<int64_t> axes;
  for (int64_t d = 0; d < std::ssize(bias); ++d) {
    if (bias[d] == 1) axes.push_back(d);
  }
  return ReductionOver(ScoresOf(shape), axes);
}

DnnAttentionShape AttentionCall::ForDnn() const {
  PARTITA_CHECK(!drops() && !has_documents && cap == 0 && !(has_bias && mask.window > 0));
  const KeyRange range = SeenKeys();
  const int64_t seen = range.end - range.begin;
  const auto of_queries = [&](int64_t width, int64_t pitch) -> DnnAttentionShape::View {
    return {{shape.batch, shape.query_heads, shape.queries, width},
            {shape.queries * pitch, width, pitch, 1}};
  };
  const auto of_keys = [&](int64_t width, int64_t pitch) -> DnnAttentionShape::View {
    return {{shape.batch, shape.key_heads, seen, width}, {shape.keys * pitch, width, pitch, 1}};
  };
  DnnAttentionShape dnn = {
      .backward = backward,
      .dtype = dtype,
      .q = of_queries(shape.width, shape.query_pitch),
      .k = of_keys(shape.width, shape.key_pitch),
      .v = of_keys(shape.value_width, shape.value_pitch),
      .out = of_queries(shape.value_width, shape.query_heads * shape.value_width),
      .bias_gradient = trains_bias,
      .scale = shape.scale,
      .has_lengths = seen % kDnnTile != 0 || shape.queries % kDnnTile != 0,
      .deterministic = is_repeatable || !backward};
  // Where even the first query sees every key, there is nothing to mask.
  if (mask.causal && shape.first_query < range.end - 1) {
    dnn.causal_offset = shape.first_query - range.begin;
  }
  if (mask.KeysOf(shape.first_query + queries - 1, keys).begin > range.begin)
    dnn.window = mask.window;
  if (shape.has_bias) {
    // A trained bias goes in full, as cuDNN may sum its gradient with atomics and in 16 bits.
    const Shape extents = trains_bias ? ScoresOf(shape) : bias;
    // It refuses a gradient whose rows are padded.
    const int64_t pitch = trains_bias ? seen : RoundUp(seen, kAlignedElements);
    // Its gradient is wrong, with no error, for a bias of one row. So a stride of 0 repeats the
    // row.
    dnn.bias = {
        {extents[0], extents[1], queries, seen},
        {extents[1] * extents[2] * pitch, extents[2] * pitch, extents[2] < queries ? 0 : pitch, 1}};
  }
  return dnn;
}

}  // namespace partita::cuda
