#include "runtime/cuda/experts/rows.h"
#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/grid.cuh"
#include "runtime/cuda/kernels/packs.cuh"

namespace partita::cuda {
namespace {

template <typename P>
void SpreadPacks(cudaStream_t stream, const SortedRows& rows, int64_t packs, const P* of_tokens,
                 P* of_rows) {
  ThreadForEach(stream, rows.tokens * packs, [=] __device__(int64_t at) {
    const int64_t token = at / packs;
    const P pack = of_tokens[at];
    for (int choice = token * rows.choices; choice < (token + 1) * rows.choices; ++choice) {
      const int row = rows.row_of[choice];
      if (row >= 0) of_rows[at + (row - token) * packs] = pack;
    }
  });
}

template <typename P>
void SpreadBiasPacks(cudaStream_t stream, const SortedRows& rows, int packs, const P* of_experts,
                     P* of_rows) {
  WarpForEach(stream, rows.most_rows, [=] __device__(int64_t row) {
    if (row >= rows.starts[rows.experts]) return;
    const int64_t expert = rows.ids[rows.choice_of[row]] - rows.first_expert;
    for (int i = Lane(); i < packs; i += kWarpSize)
      of_rows[row * packs + i] = of_experts[expert * packs + i];
  });
}

template <typename P>
void SumPacksByToken(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms, P* sums) {
  const int64_t packs = terms.width / P::kSize;
  ThreadForEach(stream, rows.tokens * packs, [=] __device__(int64_t at) {
    const int64_t token = at / packs;
    const int64_t column = at - token * packs;
    float sum[P::kSize] = {};
    for (int choice = token * rows.choices; choice < (token + 1) * rows.choices; ++choice) {
      const int row = rows.row_of[choice];
      if (row < 0) continue;
      const P values = static_cast<const P*>(terms.values.data)[row * packs + column];
      const float gate = terms.gates == nullptr ? 1 : terms.gates[choice];
      for (int i = 0; i < P::kSize; ++i) sum[i] += gate * values[i];
      if (terms.biases == nullptr) continue;
      const int64_t expert = rows.ids[choice] - rows.first_expert;
      const P bias = static_cast<const P*>(terms.biases)[expert * packs + column];
      for (int i = 0; i < P::kSize; ++i) sum[i] += gate * bias[i];
    }
    P result;
    for (int i = 0; i < P::kSize; ++i) result.Set(i, sum[i]);
    sums[at] = result;
  });
}

// A block takes a strip of an expert's columns. So many of its threads span that, and the others
// take further rows, so that a few experts with many rows still fill the GPU.
constexpr int kStripPacks = 8;
constexpr int kRowsAtOnce = kBlockSize / kStripPacks;

template <typename P>
__device__ void SumStrip(const SortedRows& rows, const RowTerms& terms, int64_t expert,
                         int first_pack, In total, Out sums) {
  constexpr int kColumns = kStripPacks * P::kSize;
  __shared__ float parts[kRowsAtOnce][kColumns];
  const int64_t packs = terms.width / P::kSize;
  const int lane = threadIdx.x % kStripPacks;
  const int slot = threadIdx.x / kStripPacks;
  const int end = first_pack + lane < packs ? rows.starts[expert + 1] : 0;
  float sum[P::kSize] = {};
#pragma unroll 4
  for (int row = rows.starts[expert] + slot; row < end; row += kRowsAtOnce) {
    int line = row;
    float gate = 1;
    if (terms.gates != nullptr) {
      line = rows.choice_of[row] / rows.choices;
      gate = terms.gates[rows.choice_of[row]];
    }
    const P values = static_cast<const P*>(terms.values.data)[line * packs + first_pack + lane];
    for (int i = 0; i < P::kSize; ++i) sum[i] += gate * values[i];
  }
  for (int i = 0; i < P::kSize; ++i) parts[slot][lane * P::kSize + i] = sum[i];
  __syncthreads();
  const int column = first_pack * P::kSize + threadIdx.x;
  if (threadIdx.x < kColumns && column < terms.width) {
    const int64_t at = expert * terms.width + column;
    float result = 0;
    for (int part = 0; part < kRowsAtOnce; ++part) result += parts[part][threadIdx.x];
    Store(sums, at, total.data == nullptr ? result : result + Load(total, at));
  }
  __syncthreads();
}

template <typename P>
void SumPacksByExpert(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms, In total,
                      Out sums) {
  const int64_t strips = (terms.width / P::kSize + kStripPacks - 1) / kStripPacks;
  BlockForEach(stream, rows.experts * strips, [=] __device__(int64_t task) {
    SumStrip<P>(rows, terms, task / strips, task % strips * kStripPacks, total, sums);
  });
}

template <typename Visitor>
void WithPackOf(In values, int width, const Visitor& visit) {
  WithPack(values.dtype, PackSize(values.dtype, width), visit);
}

}  // namespace

void LaunchSpreadTokens(cudaStream_t stream, const SortedRows& rows, int width, In of_tokens,
                        void* of_rows) {
  WithPackOf(of_tokens, width, [&]<typename P>(P) {
    SpreadPacks(stream, rows, width / P::kSize, static_cast<const P*>(of_tokens.data),
                static_cast<P*>(of_rows));
  });
}

void LaunchSpreadBiases(cudaStream_t stream, const SortedRows& rows, int width, In of_experts,
                        void* of_rows) {
  WithPackOf(of_experts, width, [&]<typename P>(P) {
    SpreadBiasPacks(stream, rows, width / P::kSize, static_cast<const P*>(of_experts.data),
                    static_cast<P*>(of_rows));
  });
}

void LaunchSumByToken(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms,
                      void* sums) {
  WithPackOf(terms.values, terms.width,
             [&]<typename P>(P) { SumPacksByToken(stream, rows, terms, static_cast<P*>(sums)); });
}

void LaunchSumByExpert(cudaStream_t stream, const SortedRows& rows, const RowTerms& terms, In total,
                       Out sums) {
  WithPackOf(terms.values, terms.width,
             [&]<typename P>(P) { SumPacksByExpert<P>(stream, rows, terms, total, sums); });
}

}  // namespace partita::cuda
