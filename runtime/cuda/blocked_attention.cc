#include "runtime/cuda/blocked_attention.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "cost_model/attention_blocks.h"
#include "program/gpu/attention_layout.h"
#include "runtime/cuda/attention_call.h"
#include "runtime/cuda/gemm.h"
#include "runtime/cuda/geometry.h"
#include "runtime/cuda/kernels/attention_rows.h"
#include "runtime/cuda/kernels/elementwise.h"

namespace partita::cuda {
namespace {

using Part = AttentionBlocks::Part;
using enum AttentionBlocks::Part;

// A block's products. "Slopes" are gradients. Those that a pass lacks are null.
struct BlockProducts {
  std::shared_ptr<const Gemm> dots;           // q k'
  std::shared_ptr<const Gemm> results;        // weights v, or score_slopes k
  std::shared_ptr<const Gemm> weight_slopes;  // dout v'
  std::shared_ptr<const Gemm> key_slopes;     // += score_slopes' q
  std::shared_ptr<const Gemm> value_slopes;   // += weights' dout
};

class BlockedAttention {
 public:
  BlockedAttention(Device& device, const Call& call, bool raises_bias)
      : call_(call), blocks_(AttentionDescription(call)), layout_(blocks_) {
    call_.shape.raises_bias = raises_bias;
    const GemmProblem common = {.factors = call_.dtype,
                                .tf32 = call.attributes.Flag("tf32"),
                                .timed = !call_.is_repeatable,
                                .workspace_budget = layout_.scratch_bytes};
    for (const HeadRound& round : Rounds()) {
      for (int64_t index = 0; index < blocks_.Blocks(); ++index) {
        const ScoreBlock block = BlockOf(round, index);
        const auto [entry, is_new] = products_.try_emplace(ExtentsOf(block));
        if (is_new) entry->second = ProductsOf(device, common, block);
      }
    }
  }

  int64_t WorkspaceBytes() const { return layout_.bytes; }

  void operator()(const Operands& unnamed) const {
    const AttentionOperands operands = call_.Name(unnamed);
    const int64_t bias_count = NumElements(call_.bias);
    if (call_.trains_bias) LaunchFill(operands.stream, 0, {BiasSums(operands)}, bias_count);
    for (const HeadRound& round : Rounds()) {
      Gather(operands, round, operands.q, Queries(), kQueries);
      Gather(operands, round, operands.k, Keys(), kKeys);
      Gather(operands, round, operands.v, Values(), kValues);
      call_.backward ? Backward(operands, round) : Forward(operands, round);
    }
    if (!call_.trains_bias || !IsHalf(call_.dtype)) return;
    LaunchConvertFloats(
        {.stream = operands.stream, .in = {{BiasSums(operands)}}, .out = {operands.dbias}},
        bias_count);
  }

 private:
  using Extents = std::array<int64_t, 3>;  // A block's heads, the rows of each, and its keys.

  static Extents ExtentsOf(const ScoreBlock& block) {
    return {block.round.count(), block.queries * block.group, block.keys};
  }

  std::vector<HeadRound> Rounds() const {
    const AttentionShape& shape = call_.shape;
    std::vector<HeadRound> rounds;
    for (int64_t item = 0; item < shape.batch; item += blocks_.round_items) {
      for (int64_t head = 0; head < shape.key_heads; head += blocks_.round_heads) {
        rounds.push_back({item, std::min(blocks_.round_items, shape.batch - item), head,
                          std::min(blocks_.round_heads, shape.key_heads - head)});
      }
    }
    return rounds;
  }

  // Without its arrays.
  ScoreBlock BlockOf(const HeadRound& round, int64_t index) const {
    const AttentionBlocks::Range queries = blocks_.QueriesOf(index);
    const AttentionBlocks::Range keys = blocks_.KeysOf(queries, call_.shape.first_query);
    return {.round = round,
            .first_query = static_cast<int>(queries.begin),
            .queries = static_cast<int>(queries.size),
            .group = static_cast<int>(blocks_.sizes.group),
            .first_key = static_cast<int>(keys.begin),
            .keys = static_cast<int>(keys.size)};
  }

  BlockProducts ProductsOf(Device& device, const GemmProblem& common,
                           const ScoreBlock& block) const {
    const auto [heads, rows, keys] = ExtentsOf(block);
    const auto make = [&](const ProductShape& shape, const ItemStrides& strides, bool adds) {
      GemmProblem problem = common;
      problem.shape = shape;
      problem.strides = strides;
      problem.has_addend = adds;
      return SharedGemm(device, problem);
    };
    // Each takes a block's part of the copies, whose heads lie a whole matrix apart.
    const auto rows_by_keys = [&](int64_t columns) {
      return make({heads, rows, keys, columns, false, /*b_transposed=*/true},
                  {.a = blocks_.rows * columns, .b = blocks_.keys * columns}, /*adds=*/false);
    };
    const auto sum_over_keys = [&](int64_t columns) {
      return make({heads, rows, columns, keys},
                  {.b = blocks_.keys * columns, .c = blocks_.rows * columns}, /*adds=*/false);
    };
    const auto sum_over_rows = [&](int64_t columns) {
      return make({heads, keys, columns, rows, /*a_transposed=*/true},
                  {.b = blocks_.rows * columns, .c = blocks_.keys * columns}, /*adds=*/true);
    };
    if (!call_.backward) return {rows_by_keys(blocks_.width), sum_over_keys(blocks_.value_width)};
    return {rows_by_keys(blocks_.width), sum_over_keys(blocks_.width),
            rows_by_keys(blocks_.value_width), sum_over_rows(blocks_.width),
            sum_over_rows(blocks_.value_width)};
  }

  HeadMatrices Queries() const {
    const AttentionShape& shape = call_.shape;
    return {shape.queries, shape.query_pitch, blocks_.sizes.group,
            shape.width,   blocks_.rows,      blocks_.width};
  }
  HeadMatrices Outputs() const {
    const AttentionShape& shape = call_.shape;
    return {shape.queries,       shape.query_heads * shape.value_width,
            blocks_.sizes.group, shape.value_width,
            blocks_.rows,        blocks_.value_width};
  }
  HeadMatrices Keys() const {
    const AttentionShape& shape = call_.shape;
    return {shape.keys, shape.key_pitch, 1, shape.width, blocks_.keys, blocks_.width};
  }
  HeadMatrices Values() const {
    const AttentionShape& shape = call_.shape;
    return {shape.keys, shape.value_pitch, 1, shape.value_width, blocks_.keys, blocks_.value_width};
  }

  static void* At(const AttentionOperands& operands, int64_t offset) {
    return static_cast<std::byte*>(operands.workspace) + offset;
  }
  float* Floats(const AttentionOperands& operands, Part part) const {
    return static_cast<float*>(At(operands, layout_.parts[part]));
  }
  // Where a block's queries, or its keys, start in the copy of the round's first head.
  void* AtQueries(const AttentionOperands& operands, Part part, const ScoreBlock& block) const {
    const int64_t row_bytes = blocks_.head_bytes[part] / blocks_.rows;
    return At(operands, layout_.parts[part] + row_bytes * block.first_query * block.group);
  }
  void* AtKeys(const AttentionOperands& operands, Part part, const ScoreBlock& block) const {
    const int64_t row_bytes = blocks_.head_bytes[part] / blocks_.keys;
    return At(operands, layout_.parts[part] + row_bytes * block.first_key);
  }
  float* BiasSums(const AttentionOperands& operands) const {
    return static_cast<float*>(IsHalf(call_.dtype) ? At(operands, layout_.bias_sums)
                                                   : operands.dbias.data);
  }

  ScoreBlock Placed(const AttentionOperands& operands, ScoreBlock block) const {
    const bool narrow = IsHalf(call_.dtype);
    block.dots = Floats(operands, kScores);
    block.weight_slopes = Floats(operands, kWeightSlopes);
    block.weights = {Floats(operands, narrow ? kNarrowWeights : kScores), call_.dtype};
    const bool apart = blocks_.head_bytes[kNarrowScoreSlopes] > 0;
    block.score_slopes = {Floats(operands, apart ? kNarrowScoreSlopes : kWeightSlopes),
                          call_.dtype};
    return block;
  }

  void Gather(const AttentionOperands& operands, const HeadRound& round, In operand,
              const HeadMatrices& shape, Part part) const {
    LaunchGatherHeads(operands.stream, shape, round, operand, At(operands, layout_.parts[part]));
  }

  // c is also the addend of a product that has one.
  void Multiply(const AttentionOperands& operands, const Gemm& gemm, const void* a, const void* b,
                void* c) const {
    gemm.Run(operands.stream,
             {.a = a, .b = b, .addend = c, .y = c, .workspace = At(operands, layout_.scratch)});
  }

  void Forward(const AttentionOperands& operands, const HeadRound& round) const {
    float* row_factors = Floats(operands, kRowFactors);
    for (int64_t index = 0; index < blocks_.Blocks(); ++index) {
      const ScoreBlock block = Placed(operands, BlockOf(round, index));
      const BlockProducts& products = products_.at(ExtentsOf(block));
      Multiply(operands, *products.dots, AtQueries(operands, kQueries, block),
               AtKeys(operands, kKeys, block), block.dots);
      LaunchAttentionWeights(operands, call_.shape, block, row_factors, blocks_.rows);
      Multiply(operands, *products.results, block.weights.data, AtKeys(operands, kValues, block),
               AtQueries(operands, kResults, block));
    }
    LaunchScatterHeads(operands.stream, Outputs(), round, Floats(operands, kResults), 1,
                       row_factors, operands.out);
  }

  void Backward(const AttentionOperands& operands, const HeadRound& round) const {
    Gather(operands, round, operands.dout, Outputs(), kOutSlopes);
    for (const Part sums : {kKeySlopes, kValueSlopes}) {
      LaunchFill(operands.stream, 0, {Floats(operands, sums)},
                 round.count() * blocks_.head_bytes[sums] / sizeof(float));
    }
    for (int64_t index = 0; index < blocks_.Blocks(); ++index) {
      const ScoreBlock block = Placed(operands, BlockOf(round, index));
      const BlockProducts& products = products_.at(ExtentsOf(block));
      const void* q = AtQueries(operands, kQueries, block);
      const void* k = AtKeys(operands, kKeys, block);
      const void* dout = AtQueries(operands, kOutSlopes, block);
      Multiply(operands, *products.dots, q, k, block.dots);
      Multiply(operands, *products.weight_slopes, dout, AtKeys(operands, kValues, block),
               block.weight_slopes);
      LaunchAttentionSlopes(operands, call_.shape, block);
      Multiply(operands, *products.value_slopes, block.weights.data, dout,
               AtKeys(operands, kValueSlopes, block));
      Multiply(operands, *products.key_slopes, block.score_slopes.data, q,
               AtKeys(operands, kKeySlopes, block));
      Multiply(operands, *products.results, block.score_slopes.data, k,
               AtQueries(operands, kResults, block));
      if (!call_.trains_bias) continue;
      LaunchAddBiasShare(operands.stream, BiasShareOf(block), block.weight_slopes,
                         BiasSums(operands), At(operands, layout_.scratch));
    }
    const auto scatter = [&](const HeadMatrices& shape, Part part, float scale, Out operand) {
      LaunchScatterHeads(operands.stream, shape, round, Floats(operands, part), scale, nullptr,
                         operand);
    };
    scatter(Queries(), kResults, call_.shape.scale, operands.dq);
    scatter(Keys(), kKeySlopes, call_.shape.scale, operands.dk);
    scatter(Values(), kValueSlopes, 1, operands.dv);
  }

  BiasShare BiasShareOf(const ScoreBlock& block) const {
    const auto [item, head, query, key] = call_.shape.bias_strides;
    const HeadRound& round = block.round;
    const Shape scores = {round.items, round.heads, block.queries, block.group, block.keys};
    const Shape strides = {item, head * block.group, query, head, key};
    const int64_t first = round.first_item * strides[0] + round.first_head * strides[1] +
                          block.first_query * query + block.first_key * key;
    // A bias has a stride of 0 wherever it is broadcast.
    std::vector<int64_t> summed;
    Shape kept = scores;
    for (int64_t d = 0; d < std::ssize(scores); ++d) {
      if (strides[d] != 0) continue;
      summed.push_back(d);
      kept[d] = 1;
    }
    return {.terms = ReductionOver(scores, summed),
            .targets = MakeIndexer(kept, strides, first),
            .key_of = MakeIndexer(kept, {0, 0, 0, 0, 1}, block.first_key),
            .keys = call_.shape.keys};
  }

  AttentionCall call_;
  AttentionBlocks blocks_;
  AttentionLayout layout_;
  std::map<Extents, BlockProducts> products_;
};

}  // namespace

Prepared PrepareBlockedAttention(Device& device, const Call& call, bool raises_bias) {
  const BlockedAttention attention(device, call, raises_bias);
  return {attention, attention.WorkspaceBytes()};
}

}  // namespace partita::cuda
