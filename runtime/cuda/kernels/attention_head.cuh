#pragma once

// What attention and its gradient both know of one head.

#include <cmath>
#include <cstdint>

#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/tiles.cuh"

namespace partita::cuda {

struct AttentionInputs {
  AttentionShape shape;
  In q, k, v, bias, key;
};

inline AttentionInputs InputsOf(const AttentionOperands& operands, const AttentionShape& shape) {
  return {shape, operands.q, operands.k, operands.v, operands.bias, operands.key};
}

// One block for each slab of each head's part of an array [batch, rows, heads, columns].
struct SlabGrid {
  struct Place {
    int64_t item, head, row, column;
  };

  SlabGrid(int64_t batch, int64_t heads, int64_t rows, int64_t columns)
      : heads(heads),
        down((rows + kTile - 1) / kTile),
        across((columns + kSlabWidth - 1) / kSlabWidth),
        blocks(batch * heads * down * across) {}

  __device__ Place operator[](int64_t block) const {
    const int64_t matrix = block / across / down;
    return {matrix / heads, matrix % heads, block / across % down * kTile,
            block % across * kSlabWidth};
  }

  int64_t heads, down, across, blocks;
};

// One query head of one item of the batch. i counts its queries, and j its keys.
class Head {
 public:
  __device__ Head(const AttentionInputs& in, int64_t item, int64_t head)
      : in_(in), shape_(in.shape), item_(item), head_(head) {}

  __device__ Matrix Queries() const {
    return Slice(shape_.queries, shape_.query_pitch, head_, shape_.width);
  }
  __device__ Matrix Outputs() const { return OfQueries(shape_.value_width); }
  __device__ Matrix Keys() const { return OfKeys(shape_.key_pitch, shape_.width); }
  __device__ Matrix Values() const { return OfKeys(shape_.value_pitch, shape_.value_width); }
  // A query's offset in an array [batch, queries, query_heads].
  __device__ int64_t RowOffset(int64_t i) const { return OfQueries(1).At(i, 0); }

  // No query of the tile that starts at `first` sees a key from here on.
  __device__ int64_t KeyEnd(int64_t first) const {
    return shape_.causal ? scalar::Min(shape_.keys, shape_.first_query + first + kTile)
                         : shape_.keys;
  }
  // No query before this sees key j or a later one.
  __device__ int64_t QueryBegin(int64_t j) const {
    return shape_.causal ? scalar::Max<int64_t>(j - shape_.first_query, 0) : 0;
  }

  // Minus infinity for a pair that is masked, or past the edges.
  __device__ float Score(int64_t i, int64_t j, float dot) const {
    if (i >= shape_.queries || j >= shape_.keys) return -INFINITY;
    if (shape_.causal && j > shape_.first_query + i) return -INFINITY;
    const float score = dot * shape_.scale;
    if (!shape_.has_bias) return score;
    const int64_t* strides = shape_.bias_strides;
    return score + Load(in_.bias,
                        item_ * strides[0] + head_ * strides[1] + i * strides[2] + j * strides[3]);
  }

  // What dropout multiplies a probability by.
  __device__ float Kept(int64_t i, int64_t j) const {
    if (shape_.dropout.rate == 0) return 1;
    const int64_t row = (item_ * shape_.query_heads + head_) * shape_.queries + i;
    const int64_t global_row = GlobalPosition(shape_.dropout, in_.key, row);
    return DropoutFactor(shape_.dropout, in_.key, global_row * shape_.keys + j);
  }

 private:
  __device__ Matrix Slice(int64_t rows, int64_t pitch, int64_t head, int64_t columns) const {
    return {item_ * rows * pitch + head * columns, pitch, rows, columns};
  }
  __device__ Matrix OfQueries(int64_t columns) const {
    return Slice(shape_.queries, shape_.query_heads * columns, head_, columns);
  }
  __device__ Matrix OfKeys(int64_t pitch, int64_t columns) const {
    const int64_t key_head = head_ / (shape_.query_heads / shape_.key_heads);
    return Slice(shape_.keys, pitch, key_head, columns);
  }

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  int64_t item_;
  int64_t head_;
};

// exp(score - shift), but 0 for a masked score, even if the shift is minus infinity too.
__device__ inline float Exponential(float score, float shift) {
  return score == -INFINITY ? 0.0F : std::exp(score - shift);
}

}  // namespace partita::cuda
