#include <cmath>
#include <limits>

#include "frontend/onnx/lowerings/lowering.h"

namespace partita::frontend {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// ONNX has [batch, heads, sequence, width] or [batch, sequence, heads * width].
Value SequenceBeforeHeads(const NodeContext& node, int input, std::string_view heads_attribute) {
  const Value x = node.In(input);
  if (x.rank() == 4) return Transpose(x, {0, 2, 1, 3});
  const int64_t heads = node.Int(heads_attribute, 0);
  if (x.rank() != 3 || heads < 1 || x.dim(2) % heads != 0) {
    throw InputError("input {} of shape {} does not hold {} heads", input, ToString(x.shape()),
                     heads);
  }
  return Reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads});
}

Value LaidOutLike(Value original, Value y) {
  if (original.rank() == 4) return Transpose(y, {0, 2, 1, 3});
  return Reshape(y, {y.dim(0), y.dim(1), y.dim(2) * y.dim(3)});
}

Value AsBias(Value mask) {
  if (mask.dtype() != DType::kBool) return mask;
  GraphBuilder& builder = mask.builder();
  return Where(mask, builder.Scalar(0, DType::kFloat32), builder.Scalar(kHidden, DType::kFloat32));
}

// The scores are stored, since stored plans name these operators.
Value CappedAttention(const NodeContext& node, Value q, Value k, Value v,
                      const AttentionOptions& options, double cap) {
  const auto [batch, queries, heads, keys] = std::array{q.dim(0), q.dim(1), q.dim(2), k.dim(1)};
  const int64_t group = heads / k.dim(2);
  const Value grouped = Reshape(q, {batch, queries, k.dim(2), group, q.dim(3)});
  const Value products = Einsum("bqhgd,bkhd->bhgqk", {grouped, k});
  Value scores = Unary("Tanh", products * (options.scale / cap)) * cap;
  scores = Reshape(scores, {batch, heads, queries, keys});
  if (options.bias) scores = scores + options.bias;
  if (options.causal) {
    scores =
        scores + AsBias(Binary("LessOrEqual", node.Iota(keys, 1, 2), node.Iota(queries, 0, 2)));
  }
  const Value zero = ScalarLike(q, 0);
  const Value blind = Binary("Equal", ReduceMax(scores, {3}, true), ScalarLike(q, kHidden));
  const Value weights = Where(blind, zero, Softmax(Where(blind, zero, scores), 3));
  const Value y = Einsum("bhgqk,bkhd->bqhgd", {Reshape(weights, products.shape()), v});
  return Reshape(y, {batch, queries, heads, v.dim(3)});
}

Values LowerAttention(NodeContext& node) {
  if (node.Has(4) || node.Has(5) || node.Has(6) || node.Wants(1) || node.Wants(2)) {
    throw InputError("a key-value cache is for inference; export with use_cache=False");
  }
  if (node.Wants(3)) throw InputError("its scores cannot be an output; export without them");
  const Value q = SequenceBeforeHeads(node, 0, "q_num_heads");
  const Value k = SequenceBeforeHeads(node, 1, "kv_num_heads");
  const Value v = SequenceBeforeHeads(node, 2, "kv_num_heads");
  const AttentionOptions options{.scale = node.Float("scale", 1 / std::sqrt(q.dim(3))),
                                 .causal = node.Int("is_causal", 0) != 0,
                                 .bias = node.Has(3) ? AsBias(node.In(3)) : Value()};
  const double cap = node.Float("softcap", 0);
  return {LaidOutLike(node.In(0), cap > 0 ? CappedAttention(node, q, k, v, options, cap)
                                          : Attention(q, k, v, options))};
}

Values LowerRotaryEmbedding(NodeContext& node) {
  const Value x = SequenceBeforeHeads(node, 0, "num_heads");
  const int64_t width = x.dim(3);
  const int64_t given = node.Int("rotary_embedding_dim", 0);
  const int64_t turned = given == 0 ? width : given;
  if (turned < 2 || turned > width || turned % 2 != 0) {
    throw InputError("it cannot rotate {} of a head's {} elements", turned, width);
  }
  const auto table = [&](int input) {
    const Value rows =
        node.Has(3) ? Gather(node.In(input), node.In(3), 0) : node.InOfRank(input, 3);
    const Value half = Reshape(rows, {rows.dim(0), rows.dim(1), 1, turned / 2});
    return Concat({half, half}, 3);
  };
  // Interleaved pairs are sorted into halves, and back.
  const auto reorder = [&](Value y, const Shape& pairs) {
    if (node.Int("interleaved", 0) == 0) return y;
    return Reshape(Transpose(Reshape(y, Joined(DimsOf(y, 0, 3), pairs)), {0, 1, 2, 4, 3}),
                   y.shape());
  };
  Values parts = Cut(node, x, 3, {turned, width - turned});
  const Value cosine = table(1);
  const Value sine = table(2);
  parts[0] = reorder(Rotary(reorder(parts[0], {turned / 2, 2}), cosine, sine), {2, turned / 2});
  return {LaidOutLike(node.In(0), Join(node, parts, 3))};
}

}  // namespace

void AddAttentionLowerings(LoweringTable& table) {
  table["Attention"] = {LowerAttention};
  table["RotaryEmbedding"] = {LowerRotaryEmbedding};
}

}  // namespace partita::frontend
