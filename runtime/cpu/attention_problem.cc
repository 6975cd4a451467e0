#include "runtime/cpu/attention_problem.h"

#include <array>
#include <limits>

#include "runtime/cpu/simd/move.h"
#include "runtime/cpu/simd/random.h"

namespace partita::cpu {

TileSlot::TileSlot(WorkspaceLayout& layout, int64_t rows, int64_t columns)
    : stride_(simd::SpreadStride(columns)), slot_(layout.Add<float>(rows * stride_)) {}

AttentionProblem::AttentionProblem(const Call& call, bool in_one_tensor)
    : AttentionDescription(call),
      q(call.inputs[0].shape),
      k(call.inputs[1].shape),
      v(call.inputs[2].shape),
      out({batch, q.length, q.heads, v.width}),
      log_sums({batch, q.length, q.heads, 1}),
      tile_keys(std::min(kTileKeys, k.length)),
      first_query(call.input_shards[0].Begin(1)),
      add(simd::MapOf(ScalarOp::kAdd)) {
  if (in_one_tensor) {
    q.stored_heads = k.stored_heads = v.stored_heads = q.heads + k.heads + v.heads;
    k.first_head = q.heads;
    v.first_head = q.heads + k.heads;
  }
  if (has_bias) {
    bias_strides = RowMajorStrides(bias);
    for (size_t d = 0; d < bias.size(); ++d) bias_strides[d] *= bias[d] == 1 ? 0 : 1;
  }
  const Shard& shard = call.input_shards[0];
  const Shape global = shard.GlobalShape();
  batch_terms = shard.GlobalIndices(0);
  for (int64_t& term : batch_terms) term *= global[2];
  head_terms = shard.GlobalIndices(2);
  micro_batch_stride = shard.BatchStride(0) * global[2] + shard.BatchStride(2);
  global_queries = global[1];
}

simd::Scores AttentionProblem::ScoresOf(Inputs inputs, simd::Tile dots, const Stretch& band,
                                        const Stretch& seen, simd::Tile cap_slopes) const {
  const simd::Scores scores = {dots, band.size, seen.size,
                               mask.causal ? first_query + band.first + 1 - seen.first : seen.size};
  if (cap != 0) simd::CapScores(scores, cap, cap_slopes);
  for (int64_t row = 0; has_bias && row < band.size; ++row) {
    AddBias(inputs, band, row, seen, dots.Row(row), scores.Visible(row));
  }
  for (int64_t row = band.size - 1; row >= 0; --row) {
    const int64_t hidden = KeysOf(inputs, band, row).begin - seen.first;
    if (hidden <= 0) break;  // No earlier query's keys begin later.
    std::fill_n(dots.Row(row), std::min(hidden, seen.size),
                -std::numeric_limits<float>::infinity());
  }
  return scores;
}

void AttentionProblem::Pack(const void* operand, const HeadLayout& layout, const Stretch& at,
                            simd::Tile to, float factor) const {
  simd::ConvertBlock(simd::ConstFloats{operand, dtype} + layout.OffsetOf(at), {to.data},
                     {at.size, layout.width, layout.stride(), to.stride}, factor);
}

void AttentionProblem::PackTransposed(const void* operand, const HeadLayout& layout,
                                      const Stretch& at, simd::Tile to) const {
  simd::TransposeFloats(simd::ConstFloats{operand, dtype} + layout.OffsetOf(at), {to.data},
                        {at.size, layout.width, layout.stride(), to.stride});
}

void AttentionProblem::Unpack(simd::Tile from, void* operand, const HeadLayout& layout,
                              const Stretch& at, float factor) const {
  simd::ConvertBlock({from.data}, simd::Floats{operand, dtype} + layout.OffsetOf(at),
                     {at.size, layout.width, from.stride, layout.stride()}, factor);
}

int64_t AttentionProblem::BiasOffset(const Stretch& queries, int64_t row,
                                     const Stretch& keys) const {
  return queries.batch * bias_strides[0] + queries.head * bias_strides[1] +
         (queries.first + row) * bias_strides[2] + keys.first * bias_strides[3];
}

void AttentionProblem::AddBias(Inputs inputs, const Stretch& queries, int64_t row,
                               const Stretch& keys, float* scores, int64_t size) const {
  const simd::ConstFloats bias{inputs[*input_at.bias], dtype};
  const simd::Source terms[] = {{{scores}},
                                {bias + BiasOffset(queries, row, keys), bias_strides[3] == 0}};
  add(terms, {scores}, size);
}

void AttentionProblem::Drop(Inputs inputs, const Stretch& queries, int64_t row, const Stretch& keys,
                            const float* weights, float* dropped, int64_t size) const {
  const auto* key = static_cast<const uint64_t*>(inputs[*input_at.random_key]);
  const uint64_t head =
      batch_terms[queries.batch] + head_terms[queries.head] + key[2] * micro_batch_stride;
  const uint64_t query = head * global_queries + first_query + queries.first + row;
  simd::Drop({key[0], key[1], static_cast<uint64_t>(dropout_stream), dropout},
             query * k.length + keys.first, {weights}, {dropped}, size);
}

std::unique_ptr<Kernel> OnPackedOperands(const std::shared_ptr<Kernel>& kernel, bool is_gradient) {
  return MakeKernel(kernel->WorkspaceBytes(), [=](Inputs inputs, Outputs outputs, void* workspace) {
    std::array<const void*, 9> reads = {inputs[0], inputs[0]};
    std::array<void*, 4> writes = {outputs[0], outputs[0]};
    std::ranges::copy(inputs, reads.begin() + 2);
    std::ranges::copy(outputs, writes.begin() + 2);
    kernel->Run({reads.data(), inputs.size() + 2},
                is_gradient ? Outputs(writes.data(), outputs.size() + 2) : outputs, workspace);
  });
}

}  // namespace partita::cpu
