#include "runtime/cpu/linear_attention_chunk.h"

#include <algorithm>
#include <numeric>

#include "runtime/cpu/simd/map.h"
#include "runtime/cpu/simd/move.h"

namespace partita::cpu {
namespace {

using simd::ConstTile;
using simd::Tile;
using simd::TileShape;

// c = a * b + addend, where c has `shape`.
void Times(ConstTile a, ConstTile b, int64_t depth, ConstTile addend, Tile c, TileShape shape) {
  simd::Multiply(
      {.a = a, .b = b, .c = c, .m = shape.rows, .n = shape.columns, .k = depth, .addend = addend});
}

void TransposeTimes(ConstTile a, ConstTile b, int64_t depth, ConstTile addend, Tile c,
                    TileShape shape) {
  simd::Multiply({.a = a,
                  .b = b,
                  .c = c,
                  .m = shape.rows,
                  .n = shape.columns,
                  .k = depth,
                  .transpose_a = true,
                  .addend = addend});
}

void Transpose(ConstTile from, TileShape shape, Tile to) {
  simd::TransposeFloats({from.data}, {to.data},
                        {shape.rows, shape.columns, from.stride, to.stride});
}

void LoadTile(simd::ConstFloats from, int64_t heads, TileShape shape, Tile to) {
  simd::ConvertBlock(from, {to.data}, {shape.rows, shape.columns, heads * shape.columns, to.stride},
                     1);
}

void StoreTile(ConstTile from, TileShape shape, int64_t heads, simd::Floats to) {
  simd::ConvertBlock({from.data}, to,
                     {shape.rows, shape.columns, from.stride, heads * shape.columns}, 1);
}

void Clear(Tile tile, int64_t rows) { std::fill_n(tile.data, rows * tile.stride, 0.0F); }

float Flushed(float decay) { return decay < simd::kLeastDecay ? 0 : decay; }

}  // namespace

LinearAttentionChunk::LinearAttentionChunk(const LinearAttentionDescription& sizes, float* memory)
    : sizes_(sizes), per_channel_(sizes.decays > 1), memory_(memory) {
  for (Tile* tile : {&queries_, &keys_, &reading_queries_, &erasing_keys_, &writing_keys_})
    *tile = AddTile(kTokens, sizes.key_width);
  for (Tile* tile : {&query_dots_, &key_dots_, &between_, &query_pairs_, &key_pairs_})
    *tile = AddTile(kTokens, kTokens);
  for (Tile* tile : {&decays_, &from_start_, &to_end_}) *tile = AddTile(kTokens, sizes.decays);
  for (Tile* tile : {&written_, &result_}) *tile = AddTile(kTokens, sizes.value_width);
  keys_transposed_ = AddTile(sizes.key_width, kTokens);
  decays_.stride = sizes.decays;  // Their exponentials are taken in one run.
  if (!sizes.backward) return;

  for (Tile* tile : {&of_written_, &of_residuals_}) *tile = AddTile(kTokens, sizes.value_width);
  for (Tile* tile : {&of_queries_, &of_keys_, &product_}) *tile = AddTile(kTokens, sizes.key_width);
  for (Tile* tile : {&of_query_pairs_, &of_key_pairs_, &of_query_dots_, &of_key_dots_})
    *tile = AddTile(kTokens, kTokens);
  for (Tile* tile : {&of_from_start_, &of_to_end_, &of_own_})
    *tile = AddTile(kTokens, sizes.decays);
  of_whole_ = AddTile(1, sizes.key_width);
  transposed_ = AddTile(sizes.value_width, std::max(sizes.key_width, kTokens));
}

Tile LinearAttentionChunk::AddTile(int64_t rows, int64_t columns) {
  const Tile tile = {memory_ == nullptr ? nullptr : memory_ + floats_, simd::SpreadStride(columns)};
  floats_ += rows * tile.stride;
  return tile;
}

void LinearAttentionChunk::LoadKeys(simd::ConstFloats queries, simd::ConstFloats keys,
                                    const TokenLinks& links, int64_t first_token, int64_t rows) {
  rows_ = rows;
  has_queries_ = queries.data != nullptr;
  for (int64_t i = 0; i < rows; ++i) follows_[i] = links.Follows(first_token + i);
  LoadTile(keys, sizes_.key_heads, key_shape(), keys_);
  if (has_queries_) LoadTile(queries, sizes_.key_heads, key_shape(), queries_);
  if (has_queries_ && sizes_.backward) {
    for (const Tile tile : {of_queries_, of_keys_, of_query_dots_, of_key_dots_}) Clear(tile, rows);
  }
  if (per_channel_ || !(has_queries_ || sizes_.delta)) return;
  Transpose(keys_, key_shape(), keys_transposed_);
  if (has_queries_)
    Times(queries_, keys_transposed_, sizes_.key_width, {}, query_dots_, {rows, rows});
  if (sizes_.delta) Times(keys_, keys_transposed_, sizes_.key_width, {}, key_dots_, {rows, rows});
}

void LinearAttentionChunk::MultiplyDecays(const float* log_decays) {
  const int64_t width = sizes_.decays;
  LoadTile({log_decays}, sizes_.heads(), {rows_, width}, decays_);
  const simd::Source logs = {{decays_.data}};
  simd::MapOf(ScalarOp::kExp)(&logs, {decays_.data}, rows_ * width);
  for (int64_t i = 0; i < rows_; ++i) {
    float* own = decays_.Row(i);
    for (int64_t c = 0; c < width; ++c) own[c] = follows_[i] ? Flushed(own[c]) : 0;
  }
  std::copy_n(decays_.data, width, from_start_.data);
  std::fill_n(to_end_.Row(rows_ - 1), width, 1.0F);
  for (int64_t i = 1, j = rows_ - 2; i < rows_; ++i, --j) {
    for (int64_t c = 0; c < width; ++c)
      from_start_.Row(i)[c] = Flushed(from_start_.Row(i - 1)[c] * decays_.Row(i)[c]);
    for (int64_t c = 0; c < width; ++c)
      to_end_.Row(j)[c] = Flushed(to_end_.Row(j + 1)[c] * decays_.Row(j + 1)[c]);
  }
}

void LinearAttentionChunk::LoadHead(const float* log_decays, const float* rates) {
  for (int64_t i = 0; i < rows_; ++i) rates_[i] = rates[i * sizes_.heads()];
  MultiplyDecays(log_decays);
  simd::Weigh(keys_, {to_end_, per_channel_}, {}, writing_keys_, key_shape());
  if (sizes_.delta)
    simd::Weigh(keys_, {from_start_, per_channel_, -1}, {}, erasing_keys_, key_shape());
  if (has_queries_)
    simd::Weigh(queries_, {from_start_, per_channel_}, {}, reading_queries_, key_shape());
  if (!has_queries_ && !sizes_.delta) return;

  if (per_channel_) {
    simd::PairChannels({has_queries_ ? queries_ : keys_, keys_, decays_, key_shape()}, query_pairs_,
                       key_pairs_);
    return;
  }
  float latest[kTokens] = {};
  for (int64_t i = 0; i < rows_; ++i) {
    const float decay = decays_.data[i];
    for (float& product : latest) product = Flushed(product * decay);
    latest[i] = 1;
    std::copy_n(latest, kTokens, between_.Row(i));
  }
  if (has_queries_) simd::Weigh(query_dots_, {between_, true}, {}, query_pairs_, {rows_, rows_});
  if (sizes_.delta) simd::Weigh(key_dots_, {between_, true}, {}, key_pairs_, {rows_, rows_});
}

void LinearAttentionChunk::Write(simd::ConstFloats values, ConstTile state, Tile residuals) {
  LoadTile(values, sizes_.heads(), value_shape(), residuals);
  if (!sizes_.delta) return simd::Weigh(residuals, RatesAsWeights(), {}, written_, value_shape());
  Times(erasing_keys_, state, sizes_.key_width, residuals, residuals, value_shape());
  simd::Substitute(key_pairs_, rates_, /*adjoint=*/false, residuals, written_, value_shape());
}

void LinearAttentionChunk::Read(ConstTile state, simd::Floats result) {
  Times(reading_queries_, state, sizes_.key_width, {}, result_, value_shape());
  Times(query_pairs_, written_, rows_, result_, result_, value_shape());
  StoreTile(result_, value_shape(), sizes_.heads(), result);
}

void LinearAttentionChunk::Advance(ConstTile state, Tile next) {
  simd::Weigh(state, WholeDecay(), {}, next, state_shape());
  TransposeTimes(writing_keys_, written_, rows_, next, next, state_shape());
}

void LinearAttentionChunk::Backpropagate(ConstTile state, ConstTile residuals,
                                         const HeadGradients& wanted) {
  simd::Weigh(residuals, RatesAsWeights(), {}, written_, value_shape());
  LoadTile(wanted.result, sizes_.heads(), value_shape(), result_);
  TransposeTimes(query_pairs_, result_, rows_, {}, of_written_, value_shape());
  Times(writing_keys_, wanted.state, sizes_.key_width, of_written_, of_written_, value_shape());
  if (sizes_.delta) {
    simd::Substitute(key_pairs_, rates_, /*adjoint=*/true, of_written_, of_residuals_,
                     value_shape());
  } else {
    simd::Weigh(of_written_, RatesAsWeights(), {}, of_residuals_, value_shape());
  }
  StoreTile(of_residuals_, value_shape(), sizes_.heads(), wanted.values);
  for (int64_t i = 0; i < rows_; ++i) wanted.rates[i * sizes_.heads()] = 0;
  simd::AddProducts(of_written_, residuals, {wanted.rates, sizes_.heads()}, false, value_shape());

  for (const Tile tile : {of_from_start_, of_to_end_, of_own_}) Clear(tile, rows_);
  BackpropagateState(state, wanted.state);
  BackpropagatePairs();
  StoreDecayGradients(wanted.log_decays);
}

void LinearAttentionChunk::BackpropagateState(ConstTile state, Tile of_state) {
  // For rows that met a state as `weighted`, which is the queries or the keys times `weights`.
  const auto pass_back = [&](ConstTile rows, ConstTile weighted, const simd::TileWeights& weights,
                             Tile of_unweighted, Tile of_logs) {
    Times(rows, transposed_, sizes_.value_width, {}, product_, key_shape());
    simd::Weigh(product_, weights, of_unweighted, of_unweighted, key_shape());
    simd::AddProducts(product_, weighted, of_logs, per_channel_, key_shape());
  };
  Transpose(state, state_shape(), transposed_);
  pass_back(result_, reading_queries_, {from_start_, per_channel_}, of_queries_, of_from_start_);
  if (sizes_.delta)
    pass_back(of_residuals_, erasing_keys_, {from_start_, per_channel_, -1}, of_keys_,
              of_from_start_);
  Transpose(of_state, state_shape(), transposed_);
  pass_back(written_, writing_keys_, {to_end_, per_channel_}, of_keys_, of_to_end_);

  simd::Weigh(of_state, WholeDecay(), {}, of_state, state_shape());
  Clear(of_whole_, 1);
  simd::AddProducts(of_state, state, {of_whole_.data, 1}, false, state_shape());
  if (!per_channel_)
    of_whole_.data[0] = std::accumulate(of_whole_.data, of_whole_.data + sizes_.key_width, 0.0);
  TransposeTimes(reading_queries_, result_, rows_, of_state, of_state, state_shape());
  if (sizes_.delta)
    TransposeTimes(erasing_keys_, of_residuals_, rows_, of_state, of_state, state_shape());
}

void LinearAttentionChunk::BackpropagatePairs() {
  const TileShape square = {rows_, rows_};
  Transpose(written_, value_shape(), transposed_);
  Times(result_, transposed_, sizes_.value_width, {}, of_query_pairs_, square);
  if (sizes_.delta) {
    Times(of_residuals_, transposed_, sizes_.value_width, {}, of_key_pairs_, square);
    for (int64_t i = 0; i < rows_; ++i) {
      float* row = of_key_pairs_.Row(i);
      for (int64_t j = 0; j < i; ++j) row[j] = -row[j];
      std::fill(row + i, row + rows_, 0.0F);
    }
  } else {
    Clear(of_key_pairs_, rows_);
  }
  if (per_channel_) {
    simd::BackpropagateChannels({queries_, keys_, decays_, key_shape()}, of_query_pairs_,
                                of_key_pairs_, of_queries_, of_keys_, of_from_start_);
    return;
  }

  // The heads' gradients of Q K' and K K' add up, and pass on to Q and K only once.
  simd::Weigh(of_query_pairs_, {between_, true}, of_query_dots_, of_query_dots_, square);
  simd::Weigh(of_query_pairs_, {query_pairs_, true}, {}, of_query_pairs_, square);
  if (sizes_.delta) {
    simd::Weigh(of_key_pairs_, {between_, true}, of_key_dots_, of_key_dots_, square);
    simd::Weigh(of_key_pairs_, {key_pairs_, true}, of_query_pairs_, of_query_pairs_, square);
  }
  // A token's decay is a factor of each pair of an earlier token with itself or a later one.
  float later[kTokens] = {};
  for (int64_t i = rows_ - 1; i > 0; --i) {
    for (int64_t j = 0; j < i; ++j) later[j] += of_query_pairs_.Row(i)[j];
    *of_own_.Row(i) = std::reduce(later, later + i);
  }
}

void LinearAttentionChunk::StoreDecayGradients(float* log_decays) {
  const int64_t width = sizes_.decays;
  for (int64_t i = rows_ - 1; i > 0; --i) {
    for (int64_t c = 0; c < width; ++c) of_from_start_.Row(i - 1)[c] += of_from_start_.Row(i)[c];
  }
  float* earlier = of_whole_.data;  // And then, added to it, that of e at each earlier token.
  for (int64_t i = 0; i < rows_; ++i) {
    float* to = log_decays + i * sizes_.heads() * width;
    for (int64_t c = 0; c < width; ++c) {
      const float sum = of_own_.Row(i)[c] + of_from_start_.Row(i)[c] + earlier[c];
      to[c] = decays_.Row(i)[c] == 0 ? 0 : sum;
      earlier[c] += of_to_end_.Row(i)[c];
    }
  }
}

void LinearAttentionChunk::StoreKeyGradients(simd::Floats queries, simd::Floats keys) {
  if (!per_channel_) {
    Times(of_query_dots_, keys_, rows_, of_queries_, of_queries_, key_shape());
    TransposeTimes(of_query_dots_, queries_, rows_, of_keys_, of_keys_, key_shape());
  }
  if (!per_channel_ && sizes_.delta) {
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = 0; j < i; ++j) of_key_dots_.Row(j)[i] = of_key_dots_.Row(i)[j];
    }
    Times(of_key_dots_, keys_, rows_, of_keys_, of_keys_, key_shape());
  }
  StoreTile(of_queries_, key_shape(), sizes_.key_heads, queries);
  StoreTile(of_keys_, key_shape(), sizes_.key_heads, keys);
}

}  // namespace partita::cpu
