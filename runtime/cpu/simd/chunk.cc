#include "runtime/cpu/simd/chunk.h"

#include "runtime/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/chunk.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace partita::cpu::simd::HWY_NAMESPACE {
namespace {

HWY_INLINE void AddTo(Vec value, float* row, int64_t i, int64_t size) {
  Store(Load({row}, i, size) + value, {row}, i, size);
}

void Weigh(ConstTile from, const TileWeights& given, ConstTile addend, Tile to, TileShape shape) {
  const TileWeights weights = given;
  const int64_t size = shape.columns;
  for (int64_t row = 0; row < shape.rows; ++row) {
    const float* by = weights.values.Row(row);
    const Vec factor = Splat(weights.per_column ? weights.factor : weights.factor * *by);
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec value = Load({from.Row(row)}, i, size) * factor;
      if (weights.per_column) value *= Load({by}, i, size);
      if (addend.data != nullptr) value += Load({addend.Row(row)}, i, size);
      Store(value, {to.Row(row)}, i, size);
    }
  }
}

void AddProducts(ConstTile a, ConstTile b, Tile to, bool per_column, TileShape shape) {
  const int64_t size = shape.columns;
  for (int64_t row = 0; row < shape.rows; ++row) {
    Vec sum = Splat(0);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec product = Load({a.Row(row)}, i, size) * Load({b.Row(row)}, i, size);
      if (per_column) AddTo(product, to.Row(row), i, size);
      sum += product;
    }
    if (!per_column) *to.Row(row) += hn::ReduceSum(kTag, sum);
  }
}

// `kVectors` whole vectors from `column` on, or else the last part of one.
template <int kVectors>
HWY_INLINE void SubstituteColumns(ConstTile pairs, const float* rates, bool adjoint, Tile rows,
                                  Tile rated, TileShape shape, int64_t column) {
  const int64_t size = kVectors == 1 ? shape.columns - column : kVectors * kLanes;
  const int64_t pair_step = adjoint ? pairs.stride : 1;
  for (int64_t done = 0; done < shape.rows; ++done) {
    const int64_t i = adjoint ? shape.rows - 1 - done : done;
    const int64_t first = adjoint ? i + 1 : 0;
    const float* pair = adjoint ? pairs.Row(first) + i : pairs.Row(i);
    Vec sums[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] = Load({rows.Row(i) + column}, v * kLanes, size);
    for (int64_t j = 0; j < done; ++j) {
      const Vec weight = Splat(pair[j * pair_step]);
      const float* known = rated.Row(first + j) + column;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sums[v] = hn::NegMulAdd(weight, Load({known}, v * kLanes, size), sums[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Store(sums[v], {rows.Row(i) + column}, v * kLanes, size);
      Store(sums[v] * Splat(rates[i]), {rated.Row(i) + column}, v * kLanes, size);
    }
  }
}

void Substitute(ConstTile pairs, const float* rates, bool adjoint, Tile rows, Tile rated,
                TileShape shape) {
  constexpr int kWide = std::min<int>(8, 64 / kLanes);
  int64_t column = 0;
  for (; column + kWide * kLanes <= shape.columns; column += kWide * kLanes)
    SubstituteColumns<kWide>(pairs, rates, adjoint, rows, rated, shape, column);
  for (; column < shape.columns; column += kLanes)
    SubstituteColumns<1>(pairs, rates, adjoint, rows, rated, shape, column);
}

HWY_INLINE Vec Decayed(Vec weight, Vec decay) {
  const Vec product = weight * decay;
  return hn::IfThenZeroElse(hn::Lt(product, Splat(kLeastDecay)), product);
}

// Each row's decays back to each earlier one are built up in `kSpan` channels at a time.
void PairChannels(const ChannelChunk& given, Tile query_pairs, Tile key_pairs) {
  constexpr int64_t kSpan = 128;
  const ChannelChunk chunk = given;
  const auto [rows, size] = chunk.shape;
  for (int64_t i = 0; i < rows; ++i) {
    std::fill_n(query_pairs.Row(i), rows, 0.0F);
    std::fill_n(key_pairs.Row(i), rows, 0.0F);
    for (int64_t begin = 0; begin < size; begin += kSpan) {
      Vec weights[kSpan / kLanes];
      for (Vec& weight : weights) weight = Splat(1);
      for (int64_t j = i; j >= 0; --j) {
        Vec with_query = Splat(0);
        Vec with_key = Splat(0);
        for (int64_t c = begin; c < std::min(size, begin + kSpan); c += kLanes) {
          Vec& weight = weights[(c - begin) / kLanes];
          const Vec key = weight * Load({chunk.keys.Row(j)}, c, size);
          with_query = hn::MulAdd(key, Load({chunk.queries.Row(i)}, c, size), with_query);
          with_key = hn::MulAdd(key, Load({chunk.keys.Row(i)}, c, size), with_key);
          weight = Decayed(weight, Load({chunk.decays.Row(j)}, c, size));
        }
        query_pairs.Row(i)[j] += hn::ReduceSum(kTag, with_query);
        key_pairs.Row(i)[j] += hn::ReduceSum(kTag, with_key);
      }
    }
  }
}

// A token's pair with itself has no decay. It stays out of `log_sums`, where it would only cancel,
// and drown the rest if the decays are strong.
void BackpropagateChannels(const ChannelChunk& given, ConstTile query_pairs, ConstTile key_pairs,
                           Tile queries, Tile keys, Tile log_sums) {
  const ChannelChunk chunk = given;
  const int64_t rows = chunk.shape.rows;
  const int64_t size = chunk.shape.columns;
  for (int64_t c = 0; c < size; c += kLanes) {
    for (int64_t i = 0; i < rows; ++i) {
      const Vec query = Load({chunk.queries.Row(i)}, c, size);
      const Vec key = Load({chunk.keys.Row(i)}, c, size);
      Vec weight = Splat(1);
      Vec of_query = Splat(0);
      Vec of_key = Splat(0);
      for (int64_t j = i - 1; j >= 0; --j) {
        weight = Decayed(weight, Load({chunk.decays.Row(j + 1)}, c, size));
        const Vec by_query = weight * Splat(query_pairs.Row(i)[j]);
        const Vec by_key = weight * Splat(key_pairs.Row(i)[j]);
        const Vec earlier = Load({chunk.keys.Row(j)}, c, size);
        const Vec of_earlier = hn::MulAdd(by_query, query, by_key * key);
        of_query = hn::MulAdd(by_query, earlier, of_query);
        of_key = hn::MulAdd(by_key, earlier, of_key);
        AddTo(of_earlier, keys.Row(j), c, size);
        AddTo(hn::Neg(of_earlier * earlier), log_sums.Row(j), c, size);
      }
      const Vec own = Splat(query_pairs.Row(i)[i]);
      AddTo(hn::MulAdd(own, key, of_query), queries.Row(i), c, size);
      AddTo(hn::MulAdd(own, query, of_key), keys.Row(i), c, size);
      AddTo(hn::MulAdd(query, of_query, key * of_key), log_sums.Row(i), c, size);
    }
  }
}

}  // namespace
}  // namespace partita::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace partita::cpu::simd {

HWY_EXPORT(Weigh);
void Weigh(ConstTile from, const TileWeights& weights, ConstTile addend, Tile to, TileShape shape) {
  HWY_DYNAMIC_DISPATCH(Weigh)(from, weights, addend, to, shape);
}

HWY_EXPORT(AddProducts);
void AddProducts(ConstTile a, ConstTile b, Tile to, bool per_column, TileShape shape) {
  HWY_DYNAMIC_DISPATCH(AddProducts)(a, b, to, per_column, shape);
}

HWY_EXPORT(Substitute);
void Substitute(ConstTile pairs, const float* rates, bool adjoint, Tile rows, Tile rated,
                TileShape shape) {
  HWY_DYNAMIC_DISPATCH(Substitute)(pairs, rates, adjoint, rows, rated, shape);
}

HWY_EXPORT(PairChannels);
void PairChannels(const ChannelChunk& chunk, Tile query_pairs, Tile key_pairs) {
  HWY_DYNAMIC_DISPATCH(PairChannels)(chunk, query_pairs, key_pairs);
}

HWY_EXPORT(BackpropagateChannels);
void BackpropagateChannels(const ChannelChunk& chunk, ConstTile query_pairs, ConstTile key_pairs,
                           Tile queries, Tile keys, Tile log_sums) {
  HWY_DYNAMIC_DISPATCH(BackpropagateChannels)(chunk, query_pairs, key_pairs, queries, keys,
                                              log_sums);
}

}  // namespace partita::cpu::simd
#endif
