#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/attention_head.cuh"

namespace partita::cuda {

// A block takes a tile of queries through the keys, rescaling its sums whenever a row's largest
// score so far grows (Milakov and Gimelshein's online softmax).
void LaunchAttention(const AttentionOperands& operands, const AttentionShape& shape) {
  const AttentionInputs in = InputsOf(operands, shape);
  const Out out = operands.out;
  const Out lse = operands.lse;
  const SlabGrid grid(shape.batch, shape.query_heads, shape.queries, shape.value_width);
  BlockForEach(operands.stream, grid.blocks, [=] __device__(int64_t block) {
    const SlabGrid::Place place = grid[block];
    const Head head(in, place.item, place.head);
    float most[kOwnRows];
    float total[kOwnRows] = {};
    for (float& value : most) value = -INFINITY;
    Slab sums;
    for (int64_t first_key = 0; first_key < head.KeyEnd(place.row); first_key += kTile) {
      const Tile dots = RowDots(in.q, head.Queries(), place.row, in.k, head.Keys(), first_key);
      const int64_t j = first_key + Lane();
      Tile weights;
      for (int r = 0; r < kOwnRows; ++r) {
        const int64_t i = place.row + OwnRow(r);
        const float score = head.Score(i, j, dots.own[r]);
        const float new_most = scalar::Max(most[r], WarpMax(score));
        const float rescale = Exponential(most[r], new_most);
        const float weight = Exponential(score, new_most);
        most[r] = new_most;
        total[r] = total[r] * rescale + WarpSum(weight);
        ScaleRow(sums, r, rescale);
        weights.own[r] = weight * head.Kept(i, j);
      }
      AddProduct(weights, in.v, head.Values(), first_key, place.column, sums);
    }
    for (int r = 0; r < kOwnRows; ++r) {
      ScaleRow(sums, r, total[r] == 0 ? 0.0F : 1 / total[r]);
      const int64_t i = place.row + OwnRow(r);
      if (place.column == 0 && Lane() == 0 && i < in.shape.queries) {
        Store(lse, head.RowOffset(i), most[r] + std::log(total[r]));
      }
    }
    StoreSlab(sums, 1, out, head.Outputs(), place.row, place.column);
  });
}

}  // namespace partita::cuda
