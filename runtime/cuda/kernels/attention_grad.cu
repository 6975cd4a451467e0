// Each gradient has a kernel of its own, which works the scores out again. So no two blocks add to
// one element, and the result does not depend on timing.
#include <algorithm>

#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/attention_head.cuh"
#include "runtime/cuda/kernels/reduce.cuh"

namespace partita::cuda {
namespace {

struct GradInputs : AttentionInputs {
  In lse, dout;
  const float* out_dots;  // Of each row of out with that of dout.
};

struct PairGradient {
  float weight = 0;  // The probability after dropout.
  float d_score = 0;
};

// `dot` is that of query i and key j, and `value_dot` that of dout's row i and value j.
__device__ PairGradient GradientOf(const GradInputs& in, const Head& head, int64_t i, int64_t j,
                                   float dot, float value_dot) {
  const float score = head.Score(i, j, dot);
  if (score == -INFINITY) return {};
  const int64_t row = head.RowOffset(i);
  const float probability = std::exp(score - Load(in.lse, row));
  const float kept = head.Kept(i, j);
  return {probability * kept, probability * (value_dot * kept - in.out_dots[row])};
}

__device__ float RowDot(In a_array, const Matrix& a, int64_t i, In b_array, const Matrix& b,
                        int64_t j) {
  float dot = 0;
  for (int64_t t = 0; t < a.columns; ++t) {
    dot += Load(a_array, a.At(i, t)) * Load(b_array, b.At(j, t));
  }
  return dot;
}

void LaunchOutDots(cudaStream_t stream, const AttentionShape& shape, In out, In dout, float* dots) {
  const int64_t width = shape.value_width;
  WarpForEach(stream, shape.rows(), [=] __device__(int64_t row) {
    float dot = 0;
    for (int64_t i = row * width + Lane(); i < (row + 1) * width; i += kWarpSize) {
      dot += Load(out, i) * Load(dout, i);
    }
    dot = WarpSum(dot);
    if (Lane() == 0) dots[row] = dot;
  });
}

void LaunchQueryGrad(cudaStream_t stream, const GradInputs& in, Out dq) {
  const SlabGrid grid(in.shape.batch, in.shape.query_heads, in.shape.queries, in.shape.width);
  BlockForEach(stream, grid.blocks, [=] __device__(int64_t block) {
    const SlabGrid::Place place = grid[block];
    const Head head(in, place.item, place.head);
    Slab sums;
    for (int64_t first = 0; first < head.KeyEnd(place.row); first += kTile) {
      const Tile dots = RowDots(in.q, head.Queries(), place.row, in.k, head.Keys(), first);
      const Tile value_dots =
          RowDots(in.dout, head.Outputs(), place.row, in.v, head.Values(), first);
      Tile d_scores;
      for (int r = 0; r < kOwnRows; ++r) {
        const PairGradient pair = GradientOf(in, head, place.row + OwnRow(r), first + Lane(),
                                             dots.own[r], value_dots.own[r]);
        d_scores.own[r] = pair.d_score;
      }
      AddProduct(d_scores, in.k, head.Keys(), first, place.column, sums);
    }
    StoreSlab(sums, in.shape.scale, dq, head.Queries(), place.row, place.column);
  });
}

// Here a tile's rows are keys, and its columns queries.
void LaunchKeyValueGrad(cudaStream_t stream, const GradInputs& in, Out dk, Out dv) {
  const SlabGrid grid(in.shape.batch, in.shape.key_heads, in.shape.keys,
                      std::max(in.shape.width, in.shape.value_width));
  const int64_t group = in.shape.query_heads / in.shape.key_heads;
  BlockForEach(stream, grid.blocks, [=] __device__(int64_t block) {
    const SlabGrid::Place place = grid[block];
    Slab key_sums;
    Slab value_sums;
    for (int64_t member = 0; member < group; ++member) {
      const Head head(in, place.item, place.head * group + member);
      for (int64_t first = head.QueryBegin(place.row); first < in.shape.queries; first += kTile) {
        const Tile dots = RowDots(in.k, head.Keys(), place.row, in.q, head.Queries(), first);
        const Tile value_dots =
            RowDots(in.v, head.Values(), place.row, in.dout, head.Outputs(), first);
        Tile weights;
        Tile d_scores;
        for (int r = 0; r < kOwnRows; ++r) {
          const PairGradient pair = GradientOf(in, head, first + Lane(), place.row + OwnRow(r),
                                               dots.own[r], value_dots.own[r]);
          weights.own[r] = pair.weight;
          d_scores.own[r] = pair.d_score;
        }
        AddProduct(d_scores, in.q, head.Queries(), first, place.column, key_sums);
        AddProduct(weights, in.dout, head.Outputs(), first, place.column, value_sums);
      }
    }
    const Head head(in, place.item, place.head * group);
    StoreSlab(key_sums, in.shape.scale, dk, head.Keys(), place.row, place.column);
    StoreSlab(value_sums, 1, dv, head.Values(), place.row, place.column);
  });
}

void LaunchBiasGrad(cudaStream_t stream, const GradInputs& in, const AxesReduction& sums, Out dbias,
                    void* workspace) {
  const auto term = [=] __device__(int64_t element, int64_t t) {
    const int64_t score = sums.kept(element) + sums.reduced(t);
    const int64_t j = score % in.shape.keys;
    const int64_t i = score / in.shape.keys % in.shape.queries;
    const int64_t matrix = score / in.shape.keys / in.shape.queries;
    const Head head(in, matrix / in.shape.query_heads, matrix % in.shape.query_heads);
    const float dot = RowDot(in.q, head.Queries(), i, in.k, head.Keys(), j);
    const float value_dot = RowDot(in.dout, head.Outputs(), i, in.v, head.Values(), j);
    return GradientOf(in, head, i, j, dot, value_dot).d_score;
  };
  Reduce<float>(stream, sums.grid, Reduction::kSum, term, dbias, workspace);
}

}  // namespace

void LaunchAttentionGrad(const AttentionOperands& operands, const AttentionShape& shape,
                         const AxesReduction& bias_sums) {
  auto* out_dots = static_cast<float*>(operands.workspace);
  const GradInputs in = {
      InputsOf(operands, shape), {operands.lse.data, operands.lse.dtype}, operands.dout, out_dots};
  LaunchOutDots(operands.stream, shape, {operands.out.data, operands.out.dtype}, in.dout, out_dots);
  LaunchQueryGrad(operands.stream, in, operands.dq);
  LaunchKeyValueGrad(operands.stream, in, operands.dk, operands.dv);
  if (operands.dbias.data == nullptr) return;
  LaunchBiasGrad(operands.stream, in, bias_sums, operands.dbias,
                 static_cast<char*>(operands.workspace) + shape.GradWorkspaceBytes());
}

}  // namespace partita::cuda
