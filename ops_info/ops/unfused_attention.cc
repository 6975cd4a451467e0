#include <cmath>

#include "ops_info/ops/checks.h"
#include "ops_info/ops/functions.h"

namespace partita {
namespace {

Value HideLaterKeys(Value scores) {
  GraphBuilder& builder = scores.builder();
  const Value queries = Reshape(Iota(builder, scores.dim(2)), {scores.dim(2), 1});
  const Value is_later = Binary("Less", queries, Iota(builder, scores.dim(3)));
  return Where(is_later, ScalarLike(scores, -INFINITY), scores);
}

// Zeros for a row that is all -inf, where Softmax and its gradient would give NaN.
Value SoftmaxOrZeros(Value scores) {
  const Value largest = ReduceMax(scores, {-1}, /*keep_dims=*/true);
  const Value is_blind = Binary("Equal", largest, ScalarLike(scores, -INFINITY));
  const Value zero = ScalarLike(scores, 0);
  return Where(is_blind, zero, Softmax(Where(is_blind, zero, scores), -1));
}

}  // namespace

Value UnfusedAttention(Value query, Value key, Value value, const AttentionOptions& options) {
  ExpectRank(query.tensor().type(), 4, "the query");
  ExpectRank(key.tensor().type(), 4, "the key");
  ExpectRank(value.tensor().type(), 4, "the value");
  const int64_t batch = query.dim(0);
  const int64_t queries = query.dim(1);
  const int64_t heads = query.dim(2);
  const int64_t keys = key.dim(1);
  const int64_t key_heads = key.dim(2);
  if (key_heads == 0 || heads % key_heads != 0) {
    throw InputError("{} query heads cannot share {} key heads evenly", heads, key_heads);
  }
  const int64_t group = heads / key_heads;

  const Value grouped =
      Reshape(query * options.scale, {batch, queries, key_heads, group, query.dim(3)});
  Value scores =
      Reshape(Einsum("bqhgd,bkhd->bhgqk", {grouped, key}), {batch, heads, queries, keys});
  if (options.bias) {
    ExpectBroadcastsTo(options.bias.tensor().type(), scores.shape(), "the bias");
    scores = scores + options.bias;
  }
  if (options.causal) scores = HideLaterKeys(scores);
  Value weights = options.bias ? SoftmaxOrZeros(scores) : Softmax(scores, -1);
  weights = Dropout(weights, options.dropout, options.dropout_stream);
  weights = Reshape(weights, {batch, key_heads, group, queries, keys});
  return Reshape(Einsum("bhgqk,bkhe->bqhge", {weights, value}),
                 {batch, queries, heads, value.dim(3)});
}

}  // namespace partita
